//! The calls about tokens.

use std::sync::Arc;

use cavvy_proto::v1::{self, TokenRole};

use super::tokens::{Grant, Token, Tokens};
use crate::blocking::blocking;
use crate::request::options::Span;
use crate::request::refusal::Refusal;

pub async fn create(
    tokens: Arc<Tokens>,
    request: v1::CreateTokenRequest,
) -> Result<v1::CreateTokenResponse, Refusal> {
    let grant = match crate::request::options::api::known(request.role, "role")? {
        TokenRole::Unspecified => None,
        TokenRole::View => Some(Grant::View),
        TokenRole::Full => Some(Grant::Full),
        TokenRole::Admin => Some(Grant::Admin),
    };
    let read = |lifetime: prost_types::Duration| {
        let fits = |span: &std::time::Duration| !span.is_zero() && *span <= Span::MAX;
        lifetime.try_into().ok().filter(fits).ok_or_else(|| {
            Refusal::invalid("a token's lifetime must be more than 0 and less than a hundred years")
        })
    };
    let lifetime = request.lifetime.map(read).transpose()?;
    let v1::CreateTokenRequest { name, renew, .. } = request;
    let (token, secret) = blocking(move || match grant {
        _ if renew => tokens.renew(&name, grant, lifetime),
        Some(grant) => tokens.create(name, grant, lifetime),
        None => Err(Refusal::invalid("a token needs a `role`")),
    })
    .await?;
    tracing::info!(name = token.name, "{} a token", if renew { "renewed" } else { "created" });
    Ok(v1::CreateTokenResponse { token: Some(describe(token)), secret })
}

pub fn list(tokens: &Tokens) -> v1::ListTokensResponse {
    v1::ListTokensResponse { tokens: tokens.list().into_iter().map(describe).collect() }
}

pub async fn revoke(
    tokens: Arc<Tokens>,
    v1::RevokeTokenRequest { name }: v1::RevokeTokenRequest,
) -> Result<v1::RevokeTokenResponse, Refusal> {
    let name = blocking(move || tokens.revoke(&name).map(|()| name)).await?;
    tracing::info!(name, "revoked a token");
    Ok(v1::RevokeTokenResponse {})
}

fn describe(Token { name, grant, created, expires, .. }: Token) -> v1::Token {
    let role = match grant {
        Grant::View => TokenRole::View,
        Grant::Full => TokenRole::Full,
        Grant::Admin => TokenRole::Admin,
    };
    let (created, expires) = (Some(created.into()), expires.map(Into::into));
    v1::Token { name, role: role.into(), created, expires }
}
