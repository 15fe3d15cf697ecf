//! Runs one prompt: sends its events to the editor, and brings back the answers to approvals.

use std::collections::HashMap;

use cavvy::v1::event::Kind;
use cavvy::v1::{Approval, Done, OnAsk, Reason, SessionOptions, StopReason};
use cavvy::{Client, Decision, Turn, TurnOptions};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use serde_json::{Value, json};
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;

use super::Agent;
use super::prompt::Prompt;
use super::sessions::OpenSession;
use super::settings::if_stricter;
use crate::exit::Failure;
use crate::terminal::escape;
use crate::view::acp::{self, Updates};
use crate::view::{TranscriptMode, words};

impl Agent {
    pub(super) async fn prompt(
        &self,
        session: &OpenSession,
        prompt: Prompt,
        cancel: &CancellationToken,
    ) -> Result<Value, Failure> {
        let cancelled = json!({"stopReason": "cancelled"});
        let (text, images) = prompt.into_parts(&session.folder)?;
        self.editor.update(&session.id, session.warning.take().as_deref().map(acp::notice)).await;
        let settings = session.settings.lock().await;
        let client = self.client().await?;
        let (stored, mode) = (client.session(&session.id).await?, session.mode.get());
        if cancel.is_cancelled() {
            return Ok(cancelled);
        }
        // Another client may tighten a mode that was chosen in the editor, but not loosen it.
        let permissions = if session.has_chosen.get() { if_stricter(mode, &stored) } else { 0 };
        let options = TurnOptions::new(SessionOptions { permissions, ..settings.clone() });
        // This process may die before it learns the turn's number.
        let expected = stored.turns + 1;
        self.watcher.add(&session.id, expected)?;
        let turn = client.resume(session.id.as_str(), &text, options.images(images).keep(true));
        let turn = turn.await.inspect_err(|_| self.watcher.remove(&session.id, expected))?;
        let (number, mut asked) = (turn.number(), HashMap::new());
        if number != expected {
            self.watcher.add(&session.id, number).ok();
            self.watcher.remove(&session.id, expected);
        }
        drop(settings);

        // This is apart from the events, so that it works while the editor reads nothing.
        let withdrawn = async {
            cancel.cancelled().await;
            // A queued turn's Done waits for the turns before it, which may take hours.
            if !client.cancel(&session.id, Some(number)).await?.withdrawn.contains(&number) {
                std::future::pending::<()>().await;
            }
            self.watcher.remove(&session.id, number);
            Ok(cancelled.clone())
        };
        let outcome = tokio::select! {
            biased;
            withdrawn = withdrawn => withdrawn,
            done = self.follow(turn, session, mode, &client, cancel, &mut asked) => match done {
                _ if cancel.is_cancelled() && done.is_ok() => Ok(cancelled.clone()),
                done => done.and_then(|done| Ok(json!({"stopReason": stop_reason(&done)?}))),
            },
        };
        for request in asked.into_values() {
            self.editor.withdraw(request).await;
        }
        outcome
    }

    /// `mode` is what the editor showed at the prompt, and `asked` has its open request for each
    /// approval.
    async fn follow(
        &self,
        mut turn: Turn,
        session: &OpenSession,
        mode: i32,
        client: &Client,
        cancel: &CancellationToken,
        asked: &mut HashMap<String, u64>,
    ) -> Result<Done, Failure> {
        let mut updates = Updates::new(session.folder.clone(), TranscriptMode::Live);
        let mut answers = FuturesUnordered::new();
        loop {
            let event = tokio::select! {
                biased;
                Some(complaint) = answers.next() => {
                    self.editor.update(&session.id, complaint).await;
                    continue;
                }
                event = Turn::next(&mut turn) => event.map_err(Failure::after_start)?,
            };
            let event = event.expect("a turn's events end with its Done, or with an error");
            self.editor.update(&session.id, updates.of(&event)).await;
            match event.kind {
                // A mode that was chosen since the prompt is for the next one, and stays shown.
                Some(Kind::Started(it)) if it.permissions != mode && session.mode.get() == mode => {
                    session.mode.set(it.permissions);
                    self.editor.update(&session.id, acp::mode(it.permissions)).await;
                }
                Some(Kind::Approval(approval)) if self.settings.on_ask() != OnAsk::Deny => {
                    let params = json!({
                        "sessionId": session.id,
                        "toolCall": updates.question(&approval),
                        "options": Vec::from_iter(choices(&approval).map(|(_, kind, name)| {
                            json!({"optionId": kind, "kind": kind, "name": name})
                        })),
                    });
                    let (id, result) =
                        self.editor.request("session/request_permission", params).await;
                    asked.insert(approval.id.clone(), id);
                    answers.push(pass_on(result, approval, client, cancel));
                }
                Some(Kind::ApprovalResolved(resolved)) => {
                    if let Some(request) = asked.remove(&resolved.id) {
                        self.editor.withdraw(request).await;
                    }
                }
                Some(Kind::Done(done)) => {
                    self.watcher.remove(&session.id, turn.number());
                    return Ok(done);
                }
                _ => {}
            }
        }
    }
}

/// The answers that an approval takes, each with the protocol's kind and with its label.
fn choices(approval: &Approval) -> impl Iterator<Item = (Decision, &'static str, String)> {
    let always = format!("Always allow {}", escape::line(&approval.always, 80));
    [
        Some((Decision::Approve, "allow_once", "Allow".into())),
        (!approval.always.is_empty()).then_some((Decision::ApproveAlways, "allow_always", always)),
        Some((Decision::Refuse, "reject_once", "Refuse".into())),
    ]
    .into_iter()
    .flatten()
}

/// Gives the editor's answer to the daemon. Anything but one of the choices refuses. Returns a
/// notice if the approval still waits.
async fn pass_on(
    result: oneshot::Receiver<Value>,
    approval: Approval,
    client: &Client,
    cancel: &CancellationToken,
) -> Option<Value> {
    // After a cancel, a refusal could end the turn first, as `denied`.
    let result = result.await.ok().filter(|_| !cancel.is_cancelled())?;
    let outcome = &result["outcome"];
    let chosen = choices(&approval)
        .find(|(_, kind, _)| outcome["outcome"] == "selected" && outcome["optionId"] == *kind);
    let (id, decision) = (&approval.id, chosen.map_or(Decision::Refuse, |choice| choice.0));
    let error = client.answer(id, decision).await.err();
    let error = error.filter(|error| error.reason() != Some(Reason::NotPending))?;
    Some(acp::notice(&format!(
        "your answer did not arrive: {error}; use `cavvy approve {id}` or `cavvy deny {id}`"
    )))
}

fn stop_reason(done: &Done) -> Result<&'static str, Failure> {
    let remedy = match done.stop_reason() {
        // A refusal makes the editor drop the prompt, as the daemon has if no model saw it.
        StopReason::Denied if done.iterations == 0 => return Ok("refusal"),
        StopReason::Done | StopReason::Denied | StopReason::Blocked => return Ok("end_turn"),
        StopReason::MaxIterations | StopReason::Budget => return Ok("max_turn_requests"),
        StopReason::Cancelled => return Ok("cancelled"),
        StopReason::Timeout => "Another prompt goes on from here, and `--timeout` gives more time.",
        StopReason::Interrupted | StopReason::RuntimeError | StopReason::Unspecified => {
            "Another prompt goes on from here. If this repeats, run `cavvy doctor`."
        }
    };
    let reason = words::stop_reason(done.stop_reason).unwrap_or_default().to_uppercase();
    Err(Failure::failed(&reason, format!("{}\n{remedy}", done.text.trim_end())))
}
