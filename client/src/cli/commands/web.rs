//! `cavvy web`: opens the web console.

use std::io::IsTerminal;

use cavvy::ConsoleSite;
use qrcode::render::unicode::Dense1x2;
use qrcode::{EcLevel, QrCode};

use super::Context;
use crate::args::Web;
use crate::exit::Failure;
use crate::terminal::screen::{Screen, Style};
use crate::view::json::Object;
use crate::view::{self, words};

pub(super) async fn run(web: Web, context: Context<'_>) -> Result<(), Failure> {
    let client = context.client().await?;
    let screen = &mut context.terminal.screen;
    if web.logout {
        let ended = client.end_logins(web.everyone).await?;
        let sentence = format!("Ended {ended} {}.", if ended == 1 { "login" } else { "logins" });
        view::outcome(Object::of_type("logged_out").with("ended", ended), &sentence, screen);
        return Ok(());
    }
    let local = ConsoleSite::Loopback(web.port.unwrap_or_default());
    let login = client.create_login(if web.remote { ConsoleSite::Remote } else { local }).await?;
    let url = match context.connector.server_url() {
        // The server may know itself by another name or port than this client does.
        Some(server) => {
            let code = login.url.split_once('#').unwrap_or_default().1;
            format!("{}/#{code}", server.trim_end_matches('/'))
        }
        None => login.url,
    };
    let object = Object::of_type("login").with("url", &url);
    view::outcome(object.with("expires", words::date(login.expires)), &url, screen);
    if screen.setup.json {
        return Ok(());
    }
    screen.note(&[(Style::Dim, "The link signs one browser in as you, within 10 minutes.")]);
    // Other users can read a browser's command line. Only a link on loopback is useless to them.
    if web.remote || context.connector.is_remote() {
        show_qr_code(&url, screen);
    } else if !web.no_open && has_display() && open::that_detached(&url).is_err() {
        screen.note(&[(Style::Dim, "No browser could be started, so open it yourself.")]);
    }
    Ok(())
}

/// Without one, a text browser might be started and use the link up.
fn has_display() -> bool {
    let names = ["DISPLAY", "WAYLAND_DISPLAY", "BROWSER", "WSL_DISTRO_NAME"];
    names.into_iter().any(|name| cavvy_proto::variable(name).is_some())
}

fn show_qr_code(url: &str, screen: &mut Screen) {
    if std::io::stdout().is_terminal()
        && let Ok(code) = QrCode::with_error_correction_level(url, EcLevel::L)
    {
        let mut picture = code.render();
        let picture = picture.dark_color(Dense1x2::Light).light_color(Dense1x2::Dark).build();
        picture.lines().for_each(|line| screen.note(&[(Style::Plain, line)]));
    }
}
