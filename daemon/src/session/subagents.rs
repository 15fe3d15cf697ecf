//! Runs each task of a sub-agent as the one turn of a new session.

use cavvy_proto::v1::StopReason;
use cavvy_proto::v1::event::Kind;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use super::Sessions;
use super::intake::Submitted;
use super::request::{Request, RequestKind, Sender};
use crate::enforce::{Signal, SubagentTask};
use crate::events::notice;
use crate::execute::Work;
use crate::plan::subagents::child_options;
use crate::request::submission::Source;
use crate::request::{OptionChanges, Refusal};

pub async fn serve(sessions: Sessions, mut tasks: mpsc::Receiver<SubagentTask>) {
    while let Some(task) = tasks.recv().await {
        let sessions = sessions.clone();
        tokio::spawn(async move {
            let outcome =
                run(&sessions, &task).await.unwrap_or_else(|refusal| Err(refusal.message));
            let _ = task.outcome.send(outcome);
            drop(task.running);
        });
    }
}

async fn run(sessions: &Sessions, task: &SubagentTask) -> Result<Result<String, String>, Refusal> {
    let SubagentTask { parent, name, prompt, stop, .. } = task;
    let context = &parent.enforcer.context;
    let request = Request {
        source: Source::New,
        workdir: Some(context.workdir.to_string()),
        changes: OptionChanges {
            options: child_options(&sessions.config(), context.settings.options(), name)?,
            ..OptionChanges::default()
        },
        caller: context.caller.clone(),
        kind: RequestKind::Work(Work::Prompt(prompt.clone().into())),
        keep: false,
        receipt: None,
        sender: Sender::Parent(parent.clone()),
        abandoned: CancellationToken::new(),
    };
    let Submitted { session, mut cursor, .. } = sessions.submit(request).await?;
    parent
        .enforcer
        .signal(Signal::Event(notice(
            "sub_agent",
            format!("{name} works on it as the session {session}"),
        )))
        .await;
    let mut stopped = false;
    loop {
        let event = tokio::select! {
            event = cursor.next() => event?.ok_or_else(Refusal::shutting_down)?,
            () = stop.cancelled(), if !stopped => {
                stopped = true;
                sessions.handle(&session).await?.cancel(None).await?;
                continue;
            }
        };
        if let Some(Kind::Done(done)) = event.kind {
            let reason = cavvy_proto::word(done.stop_reason().as_str_name(), "STOP_REASON_");
            return Ok(match done.stop_reason() {
                StopReason::Done => Ok(done.output_json.unwrap_or(done.text)),
                _ => Err(format!("{name} ended as {reason}: {}", done.text)),
            });
        }
    }
}
