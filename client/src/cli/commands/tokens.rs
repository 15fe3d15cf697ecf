//! `cavvy token`: manages the tokens of remote clients and runners.

use std::time::SystemTime;

use cavvy::v1::{CreateTokenRequest, Listener, Token, TokenRole};

use super::Context;
use crate::args::TokenCommand;
use crate::exit::Failure;
use crate::terminal::escape;
use crate::terminal::screen::{Screen, Style};
use crate::view::json::{Object, present};
use crate::view::{self, words};

const NO_LISTENER: &str = "the daemon does not listen for remote clients; set `listen` under \
                           [remote] in its configuration, and restart it";

pub(super) async fn run(command: TokenCommand, context: Context<'_>) -> Result<(), Failure> {
    let client = context.client().await?;
    let screen = &mut context.terminal.screen;
    match command {
        TokenCommand::Create { name, view, admin, renew, expires, daily_budget } => {
            let role = view.then_some(TokenRole::View).or(admin.then_some(TokenRole::Admin));
            let listener = client.listener().await?;
            let role = role.or((!renew).then_some(TokenRole::Full)).unwrap_or_default().into();
            let lifetime = expires.map(TryInto::try_into).transpose();
            let lifetime = lifetime.map_err(|_| Failure::invalid("the lifetime is too long"))?;
            let request = CreateTokenRequest { name, role, lifetime, renew, daily_budget };
            let created = client.issue_token(request).await?;
            let server = present(&listener.url);
            let object = object(&created.token.unwrap_or_default()).with("server", server);
            view::outcome(object.with("token", &created.secret), &created.secret, screen);
            if !screen.setup.json {
                screen.note(&[(Style::Dim, &escape::name(&advice(&listener)))]);
            }
        }
        TokenCommand::Budget { name, usd, .. } => {
            let token = client.set_token_budget(&name, usd).await?;
            let budget = token.daily_budget.map_or_else(|| "none".into(), words::dollars);
            view::outcome(
                object(&token),
                &format!("The daily budget of {name} is {budget}."),
                screen,
            );
        }
        TokenCommand::Ls => list(&client.tokens().await?, screen),
        TokenCommand::Revoke { name } => {
            client.revoke_token(&name).await?;
            let object = Object::of_type("revoked").with("name", &name);
            view::outcome(object, &format!("Revoked {name}."), screen);
        }
        TokenCommand::Join { expires } => {
            let made = client.create_join_token(expires).await?;
            let object = Object::of_type("join_token").with("token", &made.token);
            view::outcome(object.with("expires", words::date(made.expires)), &made.token, screen);
            if !screen.setup.json {
                let until = words::date(made.expires).unwrap_or_default();
                let advice = format!("It works once, until {until}: run `cavvyd --join TOKEN`.");
                screen.note(&[(Style::Dim, &advice)]);
            }
        }
        TokenCommand::Ca => {
            let Listener { url, ca_pem } = client.listener().await?;
            if url.is_empty() {
                return Err(Failure::invalid(NO_LISTENER));
            } else if ca_pem.is_empty() {
                let message = "[remote] names a `cert`, so clients need the CA that signed that";
                return Err(Failure::invalid(message));
            } else if screen.setup.json {
                Object::of_type("ca").with("server", url).with("pem", ca_pem).show(screen);
            } else {
                ca_pem.lines().for_each(|line| screen.print(&escape::name(line)));
            }
        }
    }
    Ok(())
}

fn advice(Listener { url, ca_pem }: &Listener) -> String {
    let once = "The token is shown only now.";
    let client = format!("A client needs it in CAVVY_TOKEN, with CAVVY_SERVER={url}");
    match (url.is_empty(), ca_pem.is_empty()) {
        (true, _) => format!("{once} For now {NO_LISTENER}."),
        (false, true) => format!("{once} {client}"),
        (false, false) => {
            format!("{once} {client} and CAVVY_CA_CERT naming a copy of `cavvy token ca`.")
        }
    }
}

fn list(tokens: &[Token], screen: &mut Screen) {
    if screen.setup.json {
        return tokens.iter().for_each(|token| object(token).show(screen));
    } else if tokens.is_empty() {
        return screen.note(&[(Style::Dim, "There are no tokens.")]);
    }
    let names: Vec<_> = tokens.iter().map(|token| escape::name(&token.name)).collect();
    let width = names.iter().map(String::len).fold("NAME".len(), usize::max);
    screen.print(&format!("{:width$}  ROLE   DAILY BUDGET  {:20}  EXPIRES", "NAME", "CREATED"));
    for (token, name) in tokens.iter().zip(names) {
        let created = words::date(token.created).unwrap_or_default();
        let expires = words::date(token.expires).unwrap_or_else(|| "never".into());
        let past = if has_expired(token) { " (expired)" } else { "" };
        let budget = token.daily_budget.map_or_else(|| "none".into(), words::dollars);
        screen.print(&format!(
            "{name:width$}  {:5}  {budget:12}  {created:20}  {expires}{past}",
            role(token)
        ));
    }
}

fn object(token: &Token) -> Object {
    Object::of_type("token")
        .with("name", &token.name)
        .with("role", role(token))
        .with("created", words::date(token.created))
        .with("expires", words::date(token.expires))
        .with("daily_budget", token.daily_budget)
        .with("expired", has_expired(token))
}

fn role(token: &Token) -> String {
    cavvy_proto::word(token.role().as_str_name(), "TOKEN_ROLE_")
}

fn has_expired(token: &Token) -> bool {
    words::time(token.expires).is_some_and(|expires| expires <= SystemTime::now())
}
