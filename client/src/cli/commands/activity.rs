//! `cavvy events`: prints the starts, approvals and ends of all the caller's sessions.

use std::collections::HashMap;

use cavvy::ActivityUpdate;
use cavvy::v1::Activity;
use cavvy::v1::event::Kind;
use futures_util::TryStreamExt;

use super::Context;
use crate::exit::Failure;
use crate::terminal::escape;
use crate::terminal::screen::{Screen, Stream, Style};
use crate::view::json::Object;
use crate::view::{self, words};

/// The tags of a filter. A session has one value for a name, so two could match nothing.
pub(super) fn wanted_tags(
    pairs: Vec<(String, String)>,
) -> Result<HashMap<String, String>, Failure> {
    let mut tags = HashMap::new();
    for (name, value) in pairs {
        if tags.insert(name.clone(), value.clone()).is_some_and(|earlier| earlier != value) {
            return Err(Failure::invalid(format!(
                "--meta has two values for {name}, and a session must match all; give one"
            )));
        }
    }
    Ok(tags)
}

pub(super) async fn follow(
    meta: Vec<(String, String)>,
    context: Context<'_>,
) -> Result<(), Failure> {
    let meta = wanted_tags(meta)?;
    let mut updates = context.client().await?.activity(meta).await?;
    let terminal = context.terminal;
    terminal.screen.note(&[(Style::Dim, "Following starts, approvals and ends. Ctrl-C stops.")]);
    terminal.flush().await?;
    while let Some(update) = updates.try_next().await.map_err(Failure::after_start)? {
        let screen = &mut terminal.screen;
        match update {
            ActivityUpdate::Event(activity) => show(&activity, screen),
            ActivityUpdate::Interrupted(cause) => {
                notice("interrupted", &format!("waiting to reconnect: {cause}"), screen);
            }
            ActivityUpdate::Resumed => {
                let message = "reconnected; events of the time in between are missing, and \
                               `cavvy approvals` shows what waits";
                notice("resumed", message, screen);
            }
            _ => {}
        }
        terminal.flush().await?;
    }
    Ok(())
}

fn show(activity: &Activity, screen: &mut Screen) {
    if screen.setup.json {
        return cavvy_proto::json::activity(activity).show(screen);
    }
    let Some(event) = &activity.event else { return };
    let is_ask = matches!(event.kind, Some(Kind::Approval(_)));
    let time = words::date(event.time).unwrap_or_default() + "  ";
    let summary = escape::name(&words::summary(activity));
    let style = if is_ask { Style::Yellow } else { Style::Plain };
    screen.line(Stream::Out, &[(Style::Dim, &time), (style, &summary)]);
}

fn notice(code: &str, message: &str, screen: &mut Screen) {
    if screen.setup.json {
        let head = Object::of_type("notice").with("session", None::<&str>);
        head.with("code", code).with("message", message).show(screen);
    }
    view::warn(message, screen);
}
