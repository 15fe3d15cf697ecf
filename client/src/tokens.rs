//! The calls with which a daemon's owner, or an admin, admits remote clients.

use std::time::Duration;

use crate::v1::{self, CreateTokenResponse, Listener, Token, TokenRole};
use crate::{Client, Error};

impl Client {
    /// Makes a token. The answer has its secret, which cannot be had again.
    pub async fn create_token(
        &self,
        name: &str,
        role: TokenRole,
        lifetime: Option<Duration>,
    ) -> Result<CreateTokenResponse, Error> {
        self.issue_token(request(name, role, lifetime)?).await
    }

    /// Gives a token a new secret and lifetime. It keeps its sessions and its budget, and with
    /// [`TokenRole::Unspecified`] its role. The old secret stops working.
    pub async fn renew_token(
        &self,
        name: &str,
        role: TokenRole,
        lifetime: Option<Duration>,
    ) -> Result<CreateTokenResponse, Error> {
        let request = v1::CreateTokenRequest { renew: true, ..request(name, role, lifetime)? };
        self.issue_token(request).await
    }

    /// Makes or renews a token with all that the API offers, such as a `daily_budget`.
    pub async fn issue_token(
        &self,
        request: v1::CreateTokenRequest,
    ) -> Result<CreateTokenResponse, Error> {
        let wants_budget = request.daily_budget.is_some();
        let created = self.api().create_token(request).await?.into_inner();
        // An earlier release ignores the field. The secret is withheld, so no one can use the token.
        if wants_budget && created.token.as_ref().is_none_or(|it| it.daily_budget.is_none()) {
            let message = "the server is too old for budgets; upgrade it, and renew the token";
            return Err(Error::Invalid(message.into()));
        }
        Ok(created)
    }

    /// Changes a token's daily budget in US dollars, or takes it away. Its secret stays.
    pub async fn set_token_budget(
        &self,
        name: &str,
        daily_budget: Option<f64>,
    ) -> Result<Token, Error> {
        let request = v1::SetTokenBudgetRequest { name: name.into(), daily_budget };
        Ok(self.api().set_token_budget(request).await?.into_inner())
    }

    /// Lists the tokens, the oldest first.
    pub async fn tokens(&self) -> Result<Vec<Token>, Error> {
        Ok(self.api().list_tokens(v1::ListTokensRequest {}).await?.into_inner().tokens)
    }

    /// Ends a token and its open calls. The turns that it has started go on.
    pub async fn revoke_token(&self, name: &str) -> Result<(), Error> {
        self.api().revoke_token(v1::RevokeTokenRequest { name: name.into() }).await?;
        Ok(())
    }

    /// Says where remote clients reach the daemon, and which CA they must trust.
    pub async fn listener(&self) -> Result<Listener, Error> {
        Ok(self.api().get_listener(v1::GetListenerRequest {}).await?.into_inner())
    }
}

fn request(
    name: &str,
    role: TokenRole,
    lifetime: Option<Duration>,
) -> Result<v1::CreateTokenRequest, Error> {
    let lifetime = lifetime.map(TryInto::try_into).transpose();
    let lifetime = lifetime.map_err(|_| Error::Invalid("the lifetime is too long".into()))?;
    Ok(v1::CreateTokenRequest {
        name: name.into(),
        role: role.into(),
        lifetime,
        ..Default::default()
    })
}
