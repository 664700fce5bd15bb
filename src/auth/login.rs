//! Judges credentials. Whatever is too slow for a shard comes back as a [`Check`], to be run elsewhere; the attempt is
//! then judged again, so a verdict always comes from the rules that are in force when it is given.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use base64::Engine;
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD};
use hashbrown::HashMap;

use super::nonce::NonceKey;
use super::password::Password;
use super::permissions::Permissions;
use super::user::User;
use crate::base::ids::{AccountId, ClientId};
use crate::config::{self, Config, Credential, GLOBAL_ACCOUNT, Secret, Tls};
use crate::protocol::Credentials;
use crate::sublist::Sublist;
use crate::transport::{Directory, Identity, ListenerKind};

const TIMEOUT: Duration = Duration::from_secs(2);

/// What one connection has shown, and what checks have found out about it. It is kept for reloads to judge again.
#[derive(Default)]
pub struct Attempt {
    pub credentials: Credentials,
    /// The user that its certificate names, on a listener that maps certificates.
    pub certificate_user: Option<String>,
    /// The client has stopped sending, and has probably given up.
    pub has_left: Arc<AtomicBool>,
    password_finding: Option<(Arc<Password>, bool)>,
    signature_finding: Option<bool>,
    /// The trusted key that made the proxy's signature, if any did.
    proxy_finding: Option<Option<String>>,
}

pub enum Verdict {
    /// `None` is a client of `$G` that needed no login.
    Admit(Option<Arc<User>>),
    Reject(Rejection),
    Wait(Check),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Rejection {
    Credentials,
    ProxyNotTrusted,
    ProxyRequired,
}

pub enum Check {
    Password { expected: Arc<Password>, given: Secret },
    Signature { key: String, signature: String },
    Proxy { keys: Vec<String>, signature: String },
}

impl Check {
    /// Does the slow part, and returns what notes the result.
    pub fn run(self, nonce: &str) -> Box<dyn FnOnce(&mut Attempt) + Send> {
        match self {
            Self::Password { expected, given } => {
                let is_right = expected.matches(&given);
                Box::new(move |attempt| attempt.password_finding = Some((expected, is_right)))
            }
            Self::Signature { key, signature } => {
                let is_right = has_signed(&key, &signature, nonce);
                Box::new(move |attempt| attempt.signature_finding = Some(is_right))
            }
            Self::Proxy { keys, signature } => {
                let signer = keys.into_iter().find(|key| has_signed(key, &signature, nonce));
                Box::new(|attempt| attempt.proxy_finding = Some(signer))
            }
        }
    }
}

fn has_signed(key: &str, signature: &str, nonce: &str) -> bool {
    let signature = BASE64_URL_SAFE_NO_PAD.decode(signature).or_else(|_| BASE64_STANDARD.decode(signature));
    let key = nkeys::KeyPair::from_public_key(key);
    key.ok().zip(signature.ok()).is_some_and(|(key, signature)| key.verify(nonce.as_bytes(), &signature).is_ok())
}

impl Attempt {
    /// The trusted proxy that it came through.
    pub fn proxy(&self) -> Option<&str> {
        self.proxy_finding.as_ref()?.as_deref()
    }

    pub fn new(credentials: Credentials) -> Self {
        Self { credentials, ..Self::default() }
    }

    fn prove(&self, expected: &Arc<Password>, given: &str) -> Result<(), Verdict> {
        let given = Secret(given.into());
        let found = self.password_finding.as_ref().filter(|(checked, _)| Arc::ptr_eq(checked, expected));
        match found.map(|&(_, is_right)| is_right).or_else(|| expected.matches_quickly(&given)) {
            Some(is_right) => require(is_right),
            None => Err(Verdict::Wait(Check::Password { expected: Arc::clone(expected), given })),
        }
    }
}

fn require(condition: bool) -> Result<(), Verdict> {
    if condition { Ok(()) } else { Err(Verdict::Reject(Rejection::Credentials)) }
}

/// Who may log in, and how.
pub struct Logins {
    /// By name or nkey.
    users: HashMap<String, Arc<ListedUser>>,
    directory: Directory,
    has_nkeys: bool,
    /// The client port's, then the WebSocket port's.
    listeners: [ListenerRules; 2],
    trusted_proxies: Vec<String>,
    proxy_required: bool,
    nonce_key: NonceKey,
}

struct ListedUser {
    /// What the rest was made from.
    config: config::User,
    user: Arc<User>,
    /// `None` for an nkey.
    password: Option<Arc<Password>>,
    /// Which of the listeners are open to the user.
    listeners: [bool; 2],
}

/// What one listener asks for.
struct ListenerRules {
    needs_login: bool,
    /// The single user, or one without a name for a token.
    single: Option<(Arc<User>, Arc<Password>)>,
    /// What `single` was made from, and the `no_auth_user`.
    login: config::Login,
    /// Only the system account has users, and clients without credentials go to `$G`.
    admits_strangers: bool,
    maps_certificates: bool,
    timeout: Duration,
}

fn listener_index(listener_kind: ListenerKind) -> usize {
    usize::from(listener_kind == ListenerKind::WebSocket)
}

/// A hash that a reload leaves alone keeps what is known about it.
fn password(secret: &Secret, before: Option<&Arc<Password>>) -> Arc<Password> {
    before.filter(|before| before.is_hash(secret)).cloned().unwrap_or_else(|| Arc::new(Password::new(secret)))
}

impl ListenerRules {
    fn new(config: &Config, own: &config::Login, tls: Option<&Tls>, before: Option<&Self>) -> Self {
        let access = &config.access;
        let overrides = own.user.is_some() || own.token.is_some() || own.no_auth_user.is_some();
        let login = if overrides { own } else { &access.login };
        let single_before = before.and_then(|before| before.single.as_ref());
        let new_single = |(name, secret): (&str, &Secret)| {
            let label = match name {
                "" => format!("{GLOBAL_ACCOUNT}/token"),
                _ => format!("{GLOBAL_ACCOUNT}/user:{name}"),
            };
            let user = User { name: name.into(), label, account: AccountId::GLOBAL, permissions: None };
            (Arc::new(user), password(secret, single_before.map(|(_, password)| password)))
        };
        let single = if before.is_some_and(|before| before.login == *login) {
            single_before.cloned()
        } else {
            let token = login.token.as_ref().map(|token| ("", token));
            token.or(login.user.as_ref().map(|(name, secret)| (name.as_str(), secret))).map(new_single)
        };
        let is_system = |account: &String| access.system_account.as_ref() == Some(account);
        let admits_strangers = single.is_none()
            && login.no_auth_user.is_none()
            && !access.has_authorization_block
            && access.accounts.len() == 2
            && access.users.iter().all(|user| is_system(&user.account));
        let after_tls = tls.map(|tls| tls.timeout + Duration::from_secs(1));
        Self {
            needs_login: single.is_some() || !access.users.is_empty(),
            single,
            login: login.clone(),
            admits_strangers,
            maps_certificates: tls.is_some_and(|tls| tls.verify_and_map),
            timeout: own.timeout.or(access.login.timeout).or(after_tls).unwrap_or(TIMEOUT),
        }
    }

    fn judges_like(&self, other: &Self) -> bool {
        let Self { needs_login, single: _, login, admits_strangers, maps_certificates, timeout: _ } = self;
        (needs_login, login, admits_strangers, maps_certificates)
            == (&other.needs_login, &other.login, &other.admits_strangers, &other.maps_certificates)
    }
}

impl ListedUser {
    /// Returns `before` itself if nothing about the user has changed.
    fn new(config: &config::User, sublist: &Sublist, before: Option<&Arc<Self>>) -> Arc<Self> {
        if let Some(same) = before.filter(|before| before.config == *config) {
            return Arc::clone(same);
        }
        let (kind, password) = match &config.credential {
            Credential::Password(secret) => {
                ("user", Some(password(secret, before.and_then(|it| it.password.as_ref()))))
            }
            Credential::Nkey => ("nkey", None),
        };
        let user = User {
            name: config.name.clone(),
            label: format!("{}/{kind}:{}", config.account, config.name),
            account: sublist.account_id(&config.account),
            permissions: config.permissions.as_ref().map(Permissions::new),
        };
        let types = &config.connection_types;
        let listeners = ["STANDARD", "WEBSOCKET"].map(|kind| types.is_empty() || types.iter().any(|it| it == kind));
        Arc::new(Self { config: config.clone(), user: Arc::new(user), password, listeners })
    }
}

impl Logins {
    pub fn new(config: &Config, sublist: &Sublist, before: Option<&Self>) -> Self {
        let (access, listeners) = (&config.access, &config.listeners);
        let listed = |user: &config::User| {
            (user.name.clone(), ListedUser::new(user, sublist, before.and_then(|before| before.users.get(&user.name))))
        };
        let websocket = listeners.websocket.as_ref().map(|websocket| (&websocket.login, websocket.tls.as_ref()));
        let listeners =
            [(0, Some((&access.login, listeners.tls.as_ref()))), (1, websocket)].map(|(index, listener)| {
                let (login, tls) = listener.unwrap_or((&access.login, None));
                ListenerRules::new(config, login, tls, before.map(|before| &before.listeners[index]))
            });
        Self {
            users: access.users.iter().map(listed).collect(),
            directory: Directory::new(access.users.iter().map(|user| user.name.as_str())),
            has_nkeys: access.users.iter().any(|user| user.credential == Credential::Nkey),
            listeners,
            trusted_proxies: access.trusted_proxies.clone(),
            proxy_required: access.proxy_required,
            nonce_key: before.map_or_else(NonceKey::random, |before| before.nonce_key.clone()),
        }
    }

    /// Whether a connection that `before` admitted would be admitted in the same way now, provided that its user, if it
    /// has one, passes [`Logins::still_has`].
    pub fn has_the_rules_of(&self, before: &Self) -> bool {
        let Self { users, directory, has_nkeys, listeners, trusted_proxies, proxy_required, nonce_key: _ } = self;
        // Any user that comes, goes or changes may be the one that a certificate names. Where several distinguished
        // names fit a certificate, their order decides.
        let has_the_same_users = || {
            users.len() == before.users.len()
                && users.values().all(|listed| before.still_has(&listed.user))
                && *directory == before.directory
        };
        listeners.iter().zip(&before.listeners).all(|(new, old)| new.judges_like(old))
            && (has_nkeys, trusted_proxies, proxy_required)
                == (&before.has_nkeys, &before.trusted_proxies, &before.proxy_required)
            && users.is_empty() == before.users.is_empty()
            && (listeners.iter().all(|listener| !listener.maps_certificates) || has_the_same_users())
    }

    /// Whether nothing about this user has changed since a connection logged in as it.
    pub fn still_has(&self, user: &Arc<User>) -> bool {
        let singles = self.listeners.iter().filter_map(|listener| Some(&listener.single.as_ref()?.0));
        let listed = self.users.get(&user.name).map(|listed| &listed.user);
        singles.chain(listed).any(|known| Arc::ptr_eq(known, user))
    }

    /// What a client must sign to prove its nkey.
    pub fn nonce(&self, client: ClientId) -> String {
        self.nonce_key.nonce(client)
    }

    /// How long a client has to log in; `None` if it need not.
    pub fn timeout(&self, listener_kind: ListenerKind) -> Option<Duration> {
        let listener = &self.listeners[listener_index(listener_kind)];
        (listener.needs_login || self.proxy_required).then_some(listener.timeout)
    }

    /// Whether `INFO` says `auth_required`.
    pub fn need_credentials(&self, listener_kind: ListenerKind) -> bool {
        let listener = &self.listeners[listener_index(listener_kind)];
        listener.needs_login && listener.login.no_auth_user.is_none()
    }

    /// Whether this is a named user who is not on the list.
    pub fn has_lost(&self, user: Option<&User>) -> bool {
        user.is_some_and(|user| !user.name.is_empty() && !self.users.contains_key(&user.name))
    }

    pub fn need_nonce(&self) -> bool {
        self.has_nkeys || !self.trusted_proxies.is_empty()
    }

    /// The user that a certificate names; none if this listener maps no certificates.
    pub fn certificate_user(&self, identity: &Identity, listener_kind: ListenerKind) -> Option<&str> {
        let listener =
            Some(listener_index(listener_kind)).filter(|&listener| self.listeners[listener].maps_certificates)?;
        identity.find_user(&self.directory, |name| {
            let (name, listed) = self.users.get_key_value(name)?;
            (listed.listeners[listener] && listed.password.is_some()).then_some(name.as_str())
        })
    }

    pub fn judge(&self, attempt: &Attempt, listener_kind: ListenerKind) -> Verdict {
        self.identify(attempt, listener_kind).map_or_else(|verdict| verdict, Verdict::Admit)
    }

    fn identify(&self, attempt: &Attempt, listener_kind: ListenerKind) -> Result<Option<Arc<User>>, Verdict> {
        let is_proxied = self.is_proxied(attempt)?;
        let through_proxy = |is_required: bool| {
            if is_required && !is_proxied { Err(Verdict::Reject(Rejection::ProxyRequired)) } else { Ok(()) }
        };
        let (listener, given) = (&self.listeners[listener_index(listener_kind)], &attempt.credentials);
        if !listener.needs_login {
            return through_proxy(self.proxy_required).map(|()| None);
        }
        if let Some(listed) = self.claimed_user(attempt, listener_kind)? {
            through_proxy(self.proxy_required || listed.config.proxy_required)?;
            self.check_user(listed, attempt, listener)?;
            return Ok(Some(Arc::clone(&listed.user)));
        }
        through_proxy(self.proxy_required)?;
        match &listener.single {
            Some((user, token)) if user.name.is_empty() => attempt.prove(token, &given.token)?,
            Some((user, password)) => require(user.name == given.user).and(attempt.prove(password, &given.password))?,
            None => require(listener.admits_strangers && !listener.maps_certificates && given.names_nobody())?,
        }
        Ok(listener.single.as_ref().map(|(user, _)| Arc::clone(user)))
    }

    fn is_proxied(&self, attempt: &Attempt) -> Result<bool, Verdict> {
        let (keys, signature) = (&self.trusted_proxies, &attempt.credentials.proxy_signature);
        match &attempt.proxy_finding {
            None if signature.is_empty() || keys.is_empty() => Ok(false),
            None => Err(Verdict::Wait(Check::Proxy { keys: keys.clone(), signature: signature.clone() })),
            Some(Some(key)) if keys.contains(key) => Ok(true),
            Some(_) => Err(Verdict::Reject(Rejection::ProxyNotTrusted)),
        }
    }

    /// Who the client says that it is, if that is for the list of users to decide.
    fn claimed_user(&self, attempt: &Attempt, listener_kind: ListenerKind) -> Result<Option<&ListedUser>, Verdict> {
        let (listener, given) = (&self.listeners[listener_index(listener_kind)], &attempt.credentials);
        let (name, is_nkey) = if self.has_nkeys && !given.nkey.is_empty() {
            (&given.nkey, Some(true))
        } else if listener.maps_certificates && !self.users.is_empty() {
            (attempt.certificate_user.as_ref().ok_or(Verdict::Reject(Rejection::Credentials))?, Some(false))
        } else if let Some(name) = listener.login.no_auth_user.as_ref().filter(|_| given.names_nobody()) {
            (name, None)
        } else if given.user.is_empty() || listener.single.as_ref().is_some_and(|(user, _)| user.name == given.user) {
            return Ok(None);
        } else {
            (&given.user, Some(false))
        };
        let fits = |it: &&ListedUser| {
            it.listeners[listener_index(listener_kind)] && is_nkey.is_none_or(|is| is == it.password.is_none())
        };
        match self.users.get(name).map(Arc::as_ref).filter(fits) {
            None if self.users.is_empty() => Ok(None),
            listed => require(listed.is_some()).map(|()| listed),
        }
    }

    fn check_user(&self, listed: &ListedUser, attempt: &Attempt, listener: &ListenerRules) -> Result<(), Verdict> {
        let (given, is_default) =
            (&attempt.credentials, listener.login.no_auth_user.as_ref() == Some(&listed.user.name));
        match (&listed.password, attempt.signature_finding) {
            (None, _) if is_default => Ok(()),
            (None, Some(is_right)) => require(is_right),
            (None, None) => {
                Err(Verdict::Wait(Check::Signature { key: given.nkey.clone(), signature: given.signature.clone() }))
            }
            (Some(_), _) if is_default && given.names_nobody() && !listener.maps_certificates => Ok(()),
            (Some(password), _) => {
                // A user without a password is there for a certificate, and its name alone must not do elsewhere.
                let is_mappable =
                    (0..2).any(|index| self.listeners[index].maps_certificates && listed.listeners[index]);
                require(listener.maps_certificates || is_default || !(is_mappable && password.is_empty()))?;
                attempt.prove(password, &given.password)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::read_in_memory;

    const ANN: &str = "{user: ann, password: pw}";

    /// Whether ann's connection must be judged again when the `authorization` block changes so.
    fn must_judge_ann(before: &str, after: &str) -> bool {
        let [before, after] =
            [before, after].map(|block| read_in_memory(format!("authorization {{{block}}}").as_bytes()).unwrap());
        let sublist = Sublist::new(1);
        let before = Logins::new(&before, &sublist, None);
        let attempt = Attempt::new(Credentials { user: "ann".into(), password: "pw".into(), ..Credentials::default() });
        let Verdict::Admit(user) = before.judge(&attempt, ListenerKind::Tcp) else { panic!("ann should be admitted") };
        let after = Logins::new(&after, &sublist, Some(&before));
        !after.has_the_rules_of(&before) || user.is_some_and(|user| !after.still_has(&user))
    }

    #[test]
    fn a_connection_is_left_alone_while_only_other_users_change() {
        assert!(!must_judge_ann(&format!("users: [{ANN}]"), &format!("users: [{ANN}, {{user: bob, password: pw}}]")));
        assert!(!must_judge_ann("user: ann, password: pw", "user: ann, password: pw"));
        assert!(!must_judge_ann("", ""));
    }

    #[test]
    fn a_connection_is_judged_again_when_its_user_or_the_rules_change() {
        let listed = &format!("users: [{ANN}]");
        for (before, after) in [
            (listed.as_str(), "users: [{user: ann, password: other}]"),
            (listed, "users: [{user: ann, password: pw, permissions: {publish: a}}]"),
            (listed, "users: [{user: ann, password: pw, allowed_connection_types: [WEBSOCKET]}]"),
            (listed, "users: [{user: bob, password: pw}]"),
            (listed, ""),
            ("user: ann, password: pw", "user: ann, password: other"),
            ("user: ann, password: pw", listed),
            ("", listed),
            ("", "token: secret"),
        ] {
            assert!(must_judge_ann(before, after), "{before} to {after}");
        }
    }
}
