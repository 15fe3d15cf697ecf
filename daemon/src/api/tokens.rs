//! The calls that create, change and list tokens.

use std::time::Duration;

use cavvy_proto::v1::{self, TokenRole};

use crate::auth::tokens::{Token, TokenAccess, Tokens};
use crate::request::{Dollars, Refusal, Span};

/// It may block.
pub fn create(
    tokens: &Tokens,
    request: &v1::CreateTokenRequest,
) -> Result<v1::CreateTokenResponse, Refusal> {
    let grant = match crate::request::options::api::known(request.role, "role")? {
        TokenRole::Unspecified => None,
        TokenRole::View => Some(TokenAccess::View),
        TokenRole::Full => Some(TokenAccess::Full),
        TokenRole::Admin => Some(TokenAccess::Admin),
    };
    let read = |lifetime: prost_types::Duration| {
        let fits = |span: &Duration| !span.is_zero() && *span <= Span::MAX;
        lifetime.try_into().ok().filter(fits).ok_or_else(|| {
            Refusal::invalid("a token's lifetime must be more than 0 and less than a hundred years")
        })
    };
    let lifetime = request.lifetime.map(read).transpose()?;
    let budget = dollars(request.daily_budget)?;
    let (token, secret) = match grant {
        _ if request.renew => tokens.renew(&request.name, grant, lifetime, budget)?,
        Some(grant) => tokens.create(request.name.clone(), grant, lifetime, budget)?,
        None => return Err(Refusal::invalid("a token needs a `role`")),
    };
    let verb = if request.renew { "renewed" } else { "created" };
    tracing::info!(name = token.name, "{verb} a token");
    Ok(v1::CreateTokenResponse { token: Some(describe(token)), secret })
}

/// It may block.
pub fn set_budget(
    tokens: &Tokens,
    request: &v1::SetTokenBudgetRequest,
) -> Result<v1::Token, Refusal> {
    tokens.set_budget(&request.name, dollars(request.daily_budget)?).map(describe)
}

fn dollars(amount: Option<f64>) -> Result<Option<Dollars>, Refusal> {
    amount.map(Dollars::try_from).transpose().map_err(Refusal::invalid)
}

pub fn list(tokens: &Tokens) -> v1::ListTokensResponse {
    v1::ListTokensResponse { tokens: tokens.list().into_iter().map(describe).collect() }
}

fn describe(Token { name, grant, created, expires, daily_budget, .. }: Token) -> v1::Token {
    let role = match grant {
        TokenAccess::View => TokenRole::View,
        TokenAccess::Full => TokenRole::Full,
        TokenAccess::Admin => TokenRole::Admin,
    };
    let (created, expires) = (Some(created.into()), expires.map(Into::into));
    v1::Token {
        name,
        role: role.into(),
        created,
        expires,
        daily_budget: daily_budget.map(Dollars::get),
    }
}
