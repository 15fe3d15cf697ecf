//! Claude Code's own interface. It is one process that takes no prompt from outside once it runs,
//! so an order that was not typed into it starts it again, with the prompt as an argument.
//!
//! `launch` builds its commands, `turns` follows it while it runs, `traffic` reads its model calls,
//! and `files` reads what it writes about itself.

mod files;
mod launch;
mod traffic;
mod turns;

use std::process::ExitStatus;

use cavvy_wire::json::string;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::sync::mpsc;

use self::files::Files;
use self::launch::Launcher;
pub(super) use self::launch::{TOOLS, first_run_answers};
use self::turns::{Leave, Opening, Turns, WorkKind};
use crate::harness::driver::{QUEUED_REPORTS, enqueue};
use crate::harness::interface::{InterfaceIo, TypedInput};
use crate::harness::interface_server::Server;
use crate::harness::{Fault, Order, Report};

/// The longest prompt that is passed as an argument. Linux allows 128 KiB.
const MAX_ARGUMENT: usize = 100 << 10;
const WORKING: &str = "cavvy: Claude Code is at work without its interface, which returns when \
    that is done.";

pub(super) fn run(io: InterfaceIo) -> BoxFuture<'static, Result<ExitStatus, Fault>> {
    serve(io).boxed()
}

async fn serve(mut io: InterfaceIo) -> Result<ExitStatus, Fault> {
    let files = Files::open(&io.processes).await?;
    let mut order = io.prompts.try_recv().ok();
    loop {
        // A port of its own keeps the last words of an earlier process from this one's turns.
        let (listener, port) = io.processes.listen().await?;
        let launcher = Launcher::prepare(&io.processes, port).await;
        let opening = match order.take() {
            Some(order) => prepare(&mut io, &files, &launcher, order).await?,
            None => None,
        };
        let conversation = files.resumable(io.conversation.clone()).await;
        let prompt = opening.as_ref().map(|opening| opening.prompt.as_str());
        let is_plan = opening.as_ref().is_some_and(|opening| opening.is_plan);
        let shown = io.processes.clone().show(launcher.interface(conversation, prompt, is_plan));
        let mut server = Server::start(listener);
        let leave = tokio::select! {
            status = shown => return status,
            leave = Turns::new(&mut io, &files, opening).follow(&mut server) => leave,
        };
        // It has been hung up. Its held requests stay held, so that it acts on none of them.
        files.wait_for_exit().await;
        match leave {
            (Leave::Restart(next), _held) => order = Some(next),
            (Leave::End, _held) => return Ok(ExitStatus::default()),
        }
    }
}

/// Does the part of an order that the interface cannot do, and says what that is to begin with.
async fn prepare(
    io: &mut InterfaceIo,
    files: &Files,
    launcher: &Launcher,
    order: Order,
) -> Result<Option<Opening>, Fault> {
    let fits = |text: &str| text.len() <= MAX_ARGUMENT && !text.contains('\0');
    // It reads any slash command from its argument, and a headless turn only the user's own.
    let setup = io.processes.setup.clone();
    let means_the_same = |text: &str| {
        text.trim_start().starts_with(|first| first != '/') || super::calls_a_command(&setup, text)
    };
    let is_plan = matches!(&order, Order::Typed { typed, .. } if typed.native["is_plan"] == true);
    let (prompt, kind, note) = match order {
        Order::Prompt(prompt)
            if prompt.images.is_empty() && fits(&prompt.text) && means_the_same(&prompt.text) =>
        {
            (prompt.text, WorkKind::Prompt, String::new())
        }
        Order::Typed { typed, note } => {
            io.conversation = Some(typed.conversation.clone());
            let prompt = match &typed.input {
                TypedInput::Shell(line) => run_shell(io, files, launcher, line).await?,
                TypedInput::Prompt(_) | TypedInput::FollowUp(_) | TypedInput::Compact => {
                    string(&typed.native["prompt"])
                }
            };
            if !fits(&prompt) {
                let prompt = format!("{note}\n\n{prompt}").trim_start().to_owned();
                return run_headless(io, files, launcher, Order::Prompt(prompt.into())).await;
            }
            let is_compaction = typed.input == TypedInput::Compact;
            (prompt, if is_compaction { WorkKind::Compaction } else { WorkKind::Prompt }, note)
        }
        order => return run_headless(io, files, launcher, order).await,
    };
    Ok(Some(Opening { prompt, kind, note, is_plan }))
}

/// Runs a line of the user's own on the terminal, and gives what Claude Code would tell the model.
async fn run_shell(
    io: &mut InterfaceIo,
    files: &Files,
    launcher: &Launcher,
    line: &str,
) -> Result<String, Fault> {
    enqueue(&io.reports, traffic::shell_call(line)).await;
    io.processes.clone().show(launcher.shell(line)).await?;
    let output = files.shell_output().await;
    let prompt = format!("<bash-input>{line}</bash-input>\n<bash-stdout>{output}</bash-stdout>");
    enqueue(&io.reports, traffic::shell_result(output)).await;
    Ok(prompt)
}

async fn run_headless(
    io: &mut InterfaceIo,
    files: &Files,
    launcher: &Launcher,
    order: Order,
) -> Result<Option<Opening>, Fault> {
    io.processes.link.terminal.show(WORKING);
    let command = launcher.headless(files.resumable(io.conversation.clone()).await);
    let ((orders, prompts), (reports, mut reported)) =
        (mpsc::channel(1), mpsc::channel(QUEUED_REPORTS));
    let _ = orders.try_send(order);
    let driving = io.processes.clone().drive(command, None, (prompts, reports), super::drive);
    let relaying = async move {
        // The driver ends when `orders` is dropped. No other order comes before this one's end.
        let _orders = orders;
        while let Some(report) = tokio::select! {
            report = reported.recv() => report,
            _ = io.prompts.recv() => None,
        } {
            if let Report::Conversation(id) = &report {
                io.conversation = Some(id.clone());
            }
            let is_last = matches!(report, Report::Finished(_));
            enqueue(&io.reports, report).await;
            if is_last {
                break;
            }
        }
    };
    tokio::join!(driving, relaying).0.map(|()| None)
}
