//! Who may connect, and what each user and account may do.

use std::fmt;
use std::time::Duration;

use crate::subject::{Transform, is_subset};

pub const GLOBAL_ACCOUNT: &str = "$G";
pub const DEFAULT_SYSTEM_ACCOUNT: &str = "$SYS";

/// A password or a token, plain or as a bcrypt hash. It has no `Display`, and `Debug` hides it.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Secret(pub String);

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("[REDACTED]")
    }
}

/// Every account that is named in here is one of `accounts`, and every subject is a valid filter.
#[derive(Debug, Clone, PartialEq)]
pub struct Access {
    pub login: Login,
    /// Whether the config has an `authorization` block, even an empty one.
    pub has_authorization_block: bool,
    /// Those of the `authorization` block and of all accounts.
    pub users: Vec<User>,
    /// The first is `$G`, which holds the top-level mappings.
    pub accounts: Vec<Account>,
    pub system_account: Option<String>,
    /// The public nkeys of proxies that may vouch for a connection.
    pub trusted_proxies: Vec<String>,
    /// Every client must come through one of those.
    pub proxy_required: bool,
}

impl Default for Access {
    fn default() -> Self {
        Self {
            login: Login::default(),
            has_authorization_block: false,
            users: Vec::new(),
            accounts: [GLOBAL_ACCOUNT, DEFAULT_SYSTEM_ACCOUNT].map(Account::named).into(),
            system_account: Some(DEFAULT_SYSTEM_ACCOUNT.into()),
            trusted_proxies: Vec::new(),
            proxy_required: false,
        }
    }
}

/// What one listener asks of clients, besides being one of the users.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Login {
    /// The single user's name and password.
    pub user: Option<(String, Secret)>,
    pub token: Option<Secret>,
    /// Unless given: 2 s, or a second more than the TLS timeout.
    pub timeout: Option<Duration>,
    /// The user, by name or nkey, that a client without credentials becomes.
    pub no_auth_user: Option<String>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct User {
    /// A name, or a public nkey.
    pub name: String,
    pub credential: Credential,
    pub account: String,
    /// Its own, or else the `default_permissions` that apply to it.
    pub permissions: Option<Permissions>,
    /// In upper case, such as `STANDARD` and `WEBSOCKET`. Empty allows all.
    pub connection_types: Vec<String>,
    pub proxy_required: bool,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Credential {
    /// May be empty, as for a user whom a certificate names.
    Password(Secret),
    Nkey,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Permissions {
    pub publish: SubjectRules,
    /// An entry is a filter, or a filter, one space and a filter for queue names.
    pub subscribe: SubjectRules,
    /// With this, a missing `publish.allow` allows nothing but responses.
    pub responses: Option<ResponseAllowance>,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct SubjectRules {
    /// `None` allows whatever is not denied.
    pub allow: Option<Vec<String>>,
    pub deny: Vec<String>,
}

/// How often, and for how long, a user may publish to the reply subject of a request that it got. `None` is no limit.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct ResponseAllowance {
    pub messages_max: Option<u32>,
    pub expires_after: Option<Duration>,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Account {
    pub name: String,
    pub nkey: Option<String>,
    pub limits: AccountLimits,
    /// As configured. `$G` has JetStream without it, while there is no account but `$G` and the system's.
    pub jetstream: Option<AccountJetStream>,
    pub exports: Vec<Export>,
    /// Each is covered by an export that is open to this account, and they form no cycle.
    pub imports: Vec<Import>,
    pub mappings: Vec<Mapping>,
    pub message_trace: Option<SampledReports>,
}

impl Account {
    pub fn named(name: &str) -> Self {
        Self { name: name.into(), ..Self::default() }
    }
}

/// `None` sets no limit.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct AccountLimits {
    pub max_connections: Option<usize>,
    /// On each connection.
    pub max_subscriptions: Option<usize>,
    pub max_payload: Option<usize>,
    pub max_leafnodes: Option<usize>,
}

/// `None` sets no limit.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct AccountJetStream {
    pub max_memory: Option<u64>,
    pub max_store: Option<u64>,
    pub max_streams: Option<u64>,
    pub max_consumers: Option<u64>,
    pub max_ack_pending: Option<u64>,
    pub memory_max_stream_bytes: Option<u64>,
    pub store_max_stream_bytes: Option<u64>,
    pub max_bytes_required: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ExportKind {
    /// Messages go from the exporter to the importer.
    Stream,
    /// Requests go from the importer to the exporter, and responses come back.
    Service,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Export {
    pub kind: ExportKind,
    pub subject: String,
    /// Who may import it; empty for everybody.
    pub accounts: Vec<String>,
    /// The token, counted from 1, that an importer must fill with its own name.
    pub account_token_position: Option<usize>,
    pub response_type: ResponseType,
    /// How long a request waits for its responses; two minutes unless given.
    pub response_threshold: Option<Duration>,
    pub latency: Option<SampledReports>,
    pub allow_trace: bool,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum ResponseType {
    #[default]
    Singleton,
    Stream,
    Chunked,
}

/// Where reports about some of the messages go.
#[derive(Debug, Clone, PartialEq)]
pub struct SampledReports {
    pub subject: String,
    /// From 1 to 100; 0 samples the messages whose headers ask for it.
    pub percent: u8,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Import {
    pub kind: ExportKind,
    /// The exporter.
    pub account: String,
    /// The filter in the exporter's account.
    pub subject: String,
    /// The filter that stands for it in the importer's, with any prefix applied.
    pub local_subject: String,
    /// From the subject in the account that a message leaves to the one where it arrives; `None` if they are the same.
    pub rename: Option<Transform>,
    /// Tells the service all about the requester.
    pub share: bool,
    pub allow_trace: bool,
}

impl Export {
    pub fn covers(&self, subject: &str) -> bool {
        is_subset(subject.as_bytes(), self.subject.as_bytes())
    }
}

impl Import {
    /// Checks that the exporter's `exports` allow this import. An export of exactly its subject decides alone, so that
    /// it can keep private a part of a wider one.
    pub fn check_access(&self, importer: &str, exports: &[Export]) -> Result<(), &'static str> {
        let covering: Vec<&Export> =
            exports.iter().filter(|export| export.kind == self.kind && export.covers(&self.subject)).collect();
        let is_open = |export: &&Export| {
            let is_own =
                |position: usize| self.subject.split('.').nth(position - 1) == Some(importer) && importer != "*";
            (export.accounts.is_empty() || export.accounts.iter().any(|name| name == importer))
                && export.account_token_position.is_none_or(is_own)
        };
        match covering.iter().find(|export| export.subject == self.subject) {
            Some(exact) if is_open(exact) => Ok(()),
            None if covering.iter().any(is_open) => Ok(()),
            None if covering.is_empty() => Err("no export covers it"),
            _ => Err("its export is not open to this account"),
        }
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct Mapping {
    pub source: String,
    /// Their weights add up to 100 at most. The rest of the messages keep their subject, unless `source` is itself
    /// a destination: then they are dropped.
    pub destinations: Vec<Destination>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Destination {
    /// As it was written.
    pub subject: String,
    pub transform: Transform,
    pub weight_percent: u8,
    /// The cluster that it was written for. Those that do not apply to this server are left out, or have no weight.
    pub cluster: Option<String>,
}
