//! Who calls, and what each kind of caller may do.

use std::fmt;
use std::sync::Arc;

use cavvy_proto::v1;

use crate::auth::logins::SecretHash;
use crate::auth::tokens::Token;
use crate::blocking::blocking;
use crate::request::{Account, Reason, Refusal};

/// What a caller may do. Each role may do all that those before it may.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    /// The holder of a viewing token.
    Viewer,
    /// The holder of a full token or a client certificate.
    Remote,
    /// A member of the socket's group.
    Member,
    /// The holder of an admin token.
    Admin,
    /// The user who runs the daemon, on its socket.
    Owner,
}

/// A caller who has been authenticated. Every request that reaches a handler carries one.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Principal {
    pub role: Role,
    pub identity: Identity,
    /// Present if the caller is a browser that this identity has signed in.
    pub browser: Option<Browser>,
}

/// A browser that is signed in to the console.
#[derive(Clone)]
pub struct Browser {
    pub secret: SecretHash,
    /// What its requests bring, unless they bring their own. It holds keys.
    pub caller: Option<Arc<v1::Caller>>,
    /// Whether it is at the remote listener.
    pub is_remote: bool,
}

impl PartialEq for Browser {
    fn eq(&self, other: &Self) -> bool {
        self.secret == other.secret
    }
}

impl Eq for Browser {}

impl fmt::Debug for Browser {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("Browser")
    }
}

/// Who a caller is: a local user, the holder of a token, or the subject of a certificate.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Identity {
    User(u32),
    Token(Token),
    Certificate(String),
}

impl fmt::Display for Identity {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::User(uid) => write!(formatter, "uid {uid}"),
            Self::Token(token) => write!(formatter, "token:{}", token.name),
            Self::Certificate(name) => write!(formatter, "cert:{name}"),
        }
    }
}

/// The least role that may call a method. One that is not listed is served to no one.
pub fn required_role(path: &str) -> Option<Role> {
    let (service, method) = path.strip_prefix('/')?.split_once('/')?;
    match service {
        "cavvy.v1.Cavvy" => {}
        "cavvy.v1.Chunks" => return Some(Role::Remote),
        "cavvy.v1.Fleet" => {
            return Some(match method {
                "ListRunners" => Role::Viewer,
                "MarkApplied" => Role::Remote,
                "CreateJoinToken" | "DrainRunner" | "RevokeRunner" => Role::Admin,
                _ => return None,
            });
        }
        "grpc.health.v1.Health"
        | "grpc.reflection.v1.ServerReflection"
        | "grpc.reflection.v1alpha.ServerReflection" => return Some(Role::Viewer),
        _ => return None,
    }
    Some(match method {
        // The handlers keep `Attach.serve`, whole files and the values of variables from a viewer.
        "Attach" | "GetSession" | "ListSessions" | "ListFiles" | "Diff" | "ListApprovals" => {
            Role::Viewer
        }
        "Run" | "Resume" | "Exec" | "CreateSession" | "SendTurn" | "Cancel" | "CloseSession"
        | "DetachSession" | "DeleteSession" | "ImportSession" | "Undo" | "Apply" | "Discard"
        | "Rewind" | "Rebase" | "Commit" | "CommitChanges"
        | "Compact" | "OpenInterface" | "AnswerApproval" | "Reply" | "Say"
        // These change nothing, but read the host's folders or a session's variables, or run
        // something.
        | "ExportSession" | "ReadFile" | "Preview" | "Watch" | "Doctor" | "ListHarnesses" | "CheckPolicy" => {
            Role::Remote
        }
        "FollowAttempts" | "FollowActivity" | "GetUsage" => Role::Viewer,
        "GetIdentity" | "CreateLogin" | "EndLogins" => Role::Viewer,
        "ListAudit" | "Drain" => Role::Admin,
        "RunAttempts" => Role::Remote,
        // The first walks the state folder, and the second drops less than DeleteSession does.
        "GetStorage" | "PruneStorage" => Role::Remote,
        // The handler lets only the owner choose the npm that runs.
        "Install" => Role::Member,
        "Shutdown" | "CreateToken" | "SetTokenBudget" | "ListTokens" | "RevokeToken" | "GetListener" => Role::Admin,
        _ => return None,
    })
}

impl Principal {
    pub fn new(role: Role, identity: Identity) -> Self {
        Self { role, identity, browser: None }
    }

    pub fn of<T>(request: &tonic::Request<T>) -> Self {
        request.extensions().get::<Self>().expect("the request was authorized").clone()
    }

    pub fn require(&self, needed: Role) -> Result<(), Refusal> {
        let (reason, message) = match needed {
            _ if self.role >= needed => return Ok(()),
            Role::Viewer | Role::Remote => {
                (Reason::ViewOnly, "this token can only view; ask for one made without --view")
            }
            Role::Member => (
                Reason::NotOwner,
                "this can be done only at the daemon's socket, or with a token made with --admin",
            ),
            Role::Admin | Role::Owner => (
                Reason::NotOwner,
                "only the user who runs the daemon may do this, or a token made with --admin",
            ),
        };
        Err(Refusal::new(reason, message))
    }

    /// A browser gets nothing that would outlive its login.
    pub fn check_browser(&self, path: &str) -> Result<(), Refusal> {
        let method = path.rsplit('/').next().unwrap_or_default();
        let lasts = ["CreateLogin", "CreateToken", "CreateJoinToken", "Install"].contains(&method);
        if lasts && self.browser.is_some() {
            return Err(Refusal::new(
                Reason::Denied,
                format!("a browser's login may not call {method}; use `cavvy`"),
            ));
        }
        Ok(())
    }

    pub fn account(&self) -> Account {
        let (id, inherits) = match &self.identity {
            Identity::User(_) if self.role == Role::Owner => return Account::owner(),
            Identity::User(uid) => (format!("uid:{uid}"), false),
            Identity::Certificate(name) => (format!("cert:{name}"), false),
            Identity::Token(token) => (token.caller_id().as_str().into(), token.inherits),
        };
        let sees_all = match self.role {
            Role::Viewer | Role::Admin | Role::Owner => true,
            Role::Remote | Role::Member => false,
        };
        Account { id: id.into(), sees_all, inherits }
    }

    pub fn is_remote(&self) -> bool {
        !matches!(self.identity, Identity::User(_))
            || self.browser.as_ref().is_some_and(|it| it.is_remote)
    }

    /// The name for an approval's `by`.
    pub async fn name(&self) -> String {
        let Identity::User(uid) = self.identity else { return self.identity.to_string() };
        let user = blocking(move || nix::unistd::User::from_uid(uid.into())).await.ok().flatten();
        user.map_or_else(|| self.identity.to_string(), |user| user.name)
    }

    pub fn describe(&self) -> v1::Identity {
        v1::Identity {
            name: self.account().id.to_string(),
            view_only: self.role == Role::Viewer,
            admin: self.role >= Role::Admin,
            version: env!("CARGO_PKG_VERSION").into(),
        }
    }

    /// Removes from a session what this caller may not see.
    pub fn mask(&self, mut session: v1::Session) -> v1::Session {
        if self.role == Role::Viewer {
            session.options.iter_mut().for_each(hide_values);
        }
        session
    }
}

fn hide_values(options: &mut v1::SessionOptions) {
    for variable in &mut options.env {
        if let Some((name, _)) = variable.split_once('=') {
            *variable = format!("{name}=[hidden]");
        }
    }
    options.agents.iter_mut().filter_map(|agent| agent.options.as_mut()).for_each(hide_values);
}

#[cfg(test)]
mod tests {
    use prost::Message;

    use super::*;

    #[test]
    fn every_method_is_decided_and_a_viewer_gets_only_those_that_read() {
        let files = prost_types::FileDescriptorSet::decode(cavvy_proto::DESCRIPTORS).unwrap().file;
        let mut methods = Vec::new();
        for file in &files {
            for service in &file.service {
                for method in &service.method {
                    let path = format!("/{}.{}/{}", file.package(), service.name(), method.name());
                    let role =
                        required_role(&path).unwrap_or_else(|| panic!("decide who calls {path}"));
                    methods.push((method.name(), role));
                }
            }
        }
        let of = |role| {
            let names = methods.iter().filter(|method| method.1 == role).map(|method| method.0);
            names.collect::<Vec<_>>().join(" ")
        };
        assert_eq!(
            of(Role::Viewer),
            "ListRunners FollowAttempts Attach GetSession ListSessions ListFiles Diff ListApprovals \
             FollowActivity GetUsage GetIdentity CreateLogin EndLogins"
        );
        assert_eq!(of(Role::Member), "Install");
        assert_eq!(
            of(Role::Admin),
            "CreateJoinToken DrainRunner RevokeRunner ListAudit Drain Shutdown CreateToken SetTokenBudget \
             ListTokens RevokeToken GetListener"
        );
        for path in ["/cavvy.v1.Cavvy/Later", "/cavvy.v1.Cavvy/Diff/../Run", "/other/Diff", ""] {
            assert_eq!(required_role(path), None, "{path}");
        }
    }

    #[test]
    fn a_viewer_sees_no_value_of_a_variable_at_any_depth() {
        let session = |value: &str| {
            let env = vec![format!("A={value}"), "B".into()];
            let inner = v1::SessionOptions { env, ..Default::default() };
            let agents = vec![v1::SubAgent { options: Some(inner.clone()), ..Default::default() }];
            let options = Some(v1::SessionOptions { agents, ..inner });
            v1::Session { options, ..Default::default() }
        };
        let seen = |role| Principal::new(role, Identity::User(1)).mask(session("x=y"));
        assert_eq!([Role::Viewer, Role::Remote].map(seen), [session("[hidden]"), session("x=y")]);
    }
}
