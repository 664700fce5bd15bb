//! Judges credentials. Whatever is too slow for a shard comes back as a `Check`, to be run elsewhere; the attempt is
//! then judged again, so a verdict always comes from the rules that are in force when it is given.

use std::sync::Arc;
use std::time::Duration;

use hashbrown::HashMap;

use super::attempt::{Attempt, REJECTED, Rejection, Verdict, require};
use super::link_rules::{LinkPorts, LinkRules, usual_timeout};
use super::listed_user::{CONNECTION_TYPES, ListedUser, password};
use super::nonce::NonceKey;
use super::password::Password;
use super::user::User;
use crate::base::ids::{AccountId, ClientId};
use crate::config::{self, Config, Credential, GLOBAL_ACCOUNT, Secret, Tls};
use crate::sublist::Sublist;
use crate::transport::{Directory, Identity, ListenerKind};

/// Who may log in, and how.
pub struct Logins {
    /// By name or nkey.
    users: HashMap<String, Arc<ListedUser>>,
    directory: Directory,
    has_nkeys: bool,
    /// In the order of `CONNECTION_TYPES`.
    listeners: [ListenerRules; CONNECTION_TYPES.len()],
    links: LinkPorts,
    trusted_proxies: Vec<String>,
    proxy_required: bool,
    nonce_key: NonceKey,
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

/// The place in `CONNECTION_TYPES`. Routes and gateways have none, since the clients' rules never apply to them.
fn listener_index(listener_kind: ListenerKind) -> Option<usize> {
    match listener_kind {
        ListenerKind::Tcp | ListenerKind::Unix | ListenerKind::Internal => Some(0),
        ListenerKind::WebSocket => Some(1),
        ListenerKind::Leaf => Some(2),
        ListenerKind::LeafWebSocket => Some(3),
        ListenerKind::Route | ListenerKind::Gateway => None,
    }
}

/// Whose rules decide on a connection.
enum Rules<'a> {
    /// Those of clients, at this place in `CONNECTION_TYPES`.
    Client(usize),
    /// The same, since the leaf node port has no users.
    LeafAsClient(usize, &'a LinkRules),
    Leaf(&'a LinkRules),
    RouteOrGateway(&'a LinkRules),
    /// The config has no port for this kind of link.
    Closed,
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
        Self {
            needs_login: single.is_some() || !access.users.is_empty(),
            single,
            login: login.clone(),
            admits_strangers,
            maps_certificates: tls.is_some_and(|tls| tls.verify_and_map),
            timeout: own.timeout.or(access.login.timeout).unwrap_or_else(|| usual_timeout(tls)),
        }
    }

    fn judges_like(&self, other: &Self) -> bool {
        let Self { needs_login, single: _, login, admits_strangers, maps_certificates, timeout: _ } = self;
        (needs_login, login, admits_strangers, maps_certificates)
            == (&other.needs_login, &other.login, &other.admits_strangers, &other.maps_certificates)
    }
}

impl Logins {
    pub fn new(config: &Config, sublist: &Sublist, before: Option<&Self>) -> Self {
        let (access, listeners) = (&config.access, &config.listeners);
        let listed = |user: &config::User| {
            (user.name.clone(), ListedUser::new(user, sublist, before.and_then(|before| before.users.get(&user.name))))
        };
        let websocket = listeners.websocket.as_ref();
        let leaf = config.links.leafnodes.listener.as_ref().filter(|leaf| leaf.users.is_empty());
        let leaf_tls = leaf.and_then(|leaf| leaf.tls.as_ref());
        // Of the WebSocket port's own login, only `no_auth_user` applies to leaf nodes.
        let no_auth_user = websocket.and_then(|web| web.login.no_auth_user.clone());
        let leaf_websocket_login = config::Login {
            no_auth_user: no_auth_user.or_else(|| access.login.no_auth_user.clone()),
            ..access.login.clone()
        };
        let logins = [
            (&access.login, listeners.tls.as_ref()),
            websocket.map_or((&access.login, None), |web| (&web.login, web.tls.as_ref())),
            (&access.login, leaf_tls),
            (&leaf_websocket_login, leaf_tls),
        ];
        let listeners = std::array::from_fn(|index| {
            let (login, tls) = logins[index];
            ListenerRules::new(config, login, tls, before.map(|before| &before.listeners[index]))
        });
        Self {
            users: access.users.iter().map(listed).collect(),
            directory: Directory::new(access.users.iter().map(|user| user.name.as_str())),
            has_nkeys: access.users.iter().any(|user| user.credential == Credential::Nkey),
            listeners,
            links: LinkPorts::new(&config.links, sublist, before.map(|before| &before.links)),
            trusted_proxies: access.trusted_proxies.clone(),
            proxy_required: access.proxy_required,
            nonce_key: before.map_or_else(NonceKey::random, |before| before.nonce_key.clone()),
        }
    }

    /// Whether a connection that `before` admitted would be admitted in the same way now, provided that its user, if it
    /// has one, passes [`Logins::still_has`].
    pub fn has_the_rules_of(&self, before: &Self) -> bool {
        let Self { users, directory, has_nkeys, listeners, links, trusted_proxies, proxy_required, nonce_key: _ } =
            self;
        // Any user that comes, goes or changes may be the one that a certificate names. Where several distinguished
        // names fit a certificate, their order decides.
        let has_the_same_users = || {
            users.len() == before.users.len()
                && users.values().all(|listed| before.still_has(&listed.user))
                && *directory == before.directory
        };
        listeners.iter().zip(&before.listeners).all(|(new, old)| new.judges_like(old))
            && links.judges_like(&before.links)
            && (has_nkeys, trusted_proxies, proxy_required)
                == (&before.has_nkeys, &before.trusted_proxies, &before.proxy_required)
            && users.is_empty() == before.users.is_empty()
            && (listeners.iter().all(|listener| !listener.maps_certificates) || has_the_same_users())
    }

    /// Whether nothing about this user has changed since a connection logged in as it.
    pub fn still_has(&self, user: &Arc<User>) -> bool {
        let singles = self.listeners.iter().filter_map(|listener| Some(&listener.single.as_ref()?.0));
        let listed = self.users.get(&user.name).map(|listed| &listed.user);
        singles.chain(listed).chain(self.links.users_named(&user.name)).any(|known| Arc::ptr_eq(known, user))
    }

    /// What a client must sign to prove its nkey.
    pub fn nonce(&self, client: ClientId) -> String {
        self.nonce_key.nonce(client)
    }

    fn rules(&self, listener_kind: ListenerKind) -> Rules<'_> {
        let is_leaf = matches!(listener_kind, ListenerKind::Leaf | ListenerKind::LeafWebSocket);
        match (listener_index(listener_kind), self.links.rules(listener_kind)) {
            (Some(_), Some(link)) if link.has_users() => Rules::Leaf(link),
            (Some(index), Some(link)) => Rules::LeafAsClient(index, link),
            (Some(index), None) if !is_leaf => Rules::Client(index),
            (None, Some(link)) => Rules::RouteOrGateway(link),
            (_, None) => Rules::Closed,
        }
    }

    /// How long a connection has to log in; `None` for a client that need not.
    pub fn timeout(&self, listener_kind: ListenerKind) -> Option<Duration> {
        match self.rules(listener_kind) {
            Rules::Client(index) => {
                let listener = &self.listeners[index];
                (listener.needs_login || self.proxy_required).then_some(listener.timeout)
            }
            Rules::LeafAsClient(_, link) | Rules::Leaf(link) | Rules::RouteOrGateway(link) => Some(link.timeout()),
            Rules::Closed => Some(usual_timeout(None)),
        }
    }

    /// Whether `INFO` says `auth_required`. As in nats-server, it always does to a leaf node.
    pub fn need_credentials(&self, listener_kind: ListenerKind) -> bool {
        match self.rules(listener_kind) {
            Rules::Client(index) => {
                let listener = &self.listeners[index];
                listener.needs_login && listener.login.no_auth_user.is_none()
            }
            Rules::RouteOrGateway(link) => link.has_users(),
            Rules::LeafAsClient(..) | Rules::Leaf(_) | Rules::Closed => true,
        }
    }

    /// Whether this is a named user who is on no list.
    pub fn has_lost(&self, user: Option<&User>) -> bool {
        let is_listed = |name: &str| self.users.contains_key(name) || self.links.users_named(name).next().is_some();
        user.is_some_and(|user| !user.name.is_empty() && !is_listed(&user.name))
    }

    pub fn need_nonce(&self) -> bool {
        self.has_nkeys || !self.trusted_proxies.is_empty()
    }

    /// The user that a certificate names; none if this listener maps no certificates.
    pub fn certificate_user(&self, identity: &Identity, listener_kind: ListenerKind) -> Option<&str> {
        let listener = match self.rules(listener_kind) {
            Rules::Client(index) | Rules::LeafAsClient(index, _) if self.listeners[index].maps_certificates => index,
            Rules::Leaf(link) | Rules::RouteOrGateway(link) => return link.certificate_user(identity),
            _ => return None,
        };
        identity.find_user(&self.directory, |name| {
            let (name, listed) = self.users.get_key_value(name)?;
            (listed.listeners[listener] && listed.password.is_some()).then_some(name.as_str())
        })
    }

    pub fn judge(&self, attempt: &Attempt, listener_kind: ListenerKind) -> Verdict {
        self.identify(attempt, listener_kind).map_or_else(|verdict| verdict, Verdict::Admit)
    }

    fn identify(&self, attempt: &Attempt, listener_kind: ListenerKind) -> Result<Option<Arc<User>>, Verdict> {
        match self.rules(listener_kind) {
            Rules::Client(index) => self.identify_client(attempt, index),
            Rules::LeafAsClient(index, link) => {
                let user = self.identify_client(attempt, index)?;
                Ok(if self.listeners[index].needs_login { user } else { link.default_user() })
            }
            Rules::Leaf(link) => link.identify_user(attempt, attempt.is_proxied(&self.trusted_proxies)?).map(Some),
            Rules::RouteOrGateway(link) => link.identify_server(attempt),
            Rules::Closed => Err(REJECTED),
        }
    }

    fn identify_client(&self, attempt: &Attempt, index: usize) -> Result<Option<Arc<User>>, Verdict> {
        let is_proxied = attempt.is_proxied(&self.trusted_proxies)?;
        let through_proxy = |is_required: bool| {
            if is_required && !is_proxied { Err(Verdict::Reject(Rejection::ProxyRequired)) } else { Ok(()) }
        };
        let (listener, given) = (&self.listeners[index], &attempt.credentials);
        if !listener.needs_login {
            return through_proxy(self.proxy_required).map(|()| None);
        }
        if let Some(listed) = self.claimed_user(attempt, index)? {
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

    /// Who the client says that it is, if that is for the list of users to decide.
    fn claimed_user(&self, attempt: &Attempt, index: usize) -> Result<Option<&ListedUser>, Verdict> {
        let (listener, given) = (&self.listeners[index], &attempt.credentials);
        let (name, is_nkey) = if self.has_nkeys && !given.nkey.is_empty() {
            (&given.nkey, Some(true))
        } else if listener.maps_certificates && !self.users.is_empty() {
            (attempt.certificate_user.as_ref().ok_or(REJECTED)?, Some(false))
        } else if let Some(name) = listener.login.no_auth_user.as_ref().filter(|_| given.names_nobody()) {
            (name, None)
        } else if given.user.is_empty() || listener.single.as_ref().is_some_and(|(user, _)| user.name == given.user) {
            return Ok(None);
        } else {
            (&given.user, Some(false))
        };
        let fits = |it: &&ListedUser| it.listeners[index] && is_nkey.is_none_or(|is| is == it.password.is_none());
        match self.users.get(name).map(Arc::as_ref).filter(fits) {
            None if self.users.is_empty() => Ok(None),
            listed => require(listed.is_some()).map(|()| listed),
        }
    }

    fn check_user(&self, listed: &ListedUser, attempt: &Attempt, listener: &ListenerRules) -> Result<(), Verdict> {
        let (given, is_default) =
            (&attempt.credentials, listener.login.no_auth_user.as_ref() == Some(&listed.user.name));
        match &listed.password {
            None if is_default => Ok(()),
            None => attempt.prove_nkey(),
            Some(_) if is_default && given.names_nobody() && !listener.maps_certificates => Ok(()),
            Some(password) => {
                // A user without a password is there for a certificate, and its name alone must not do elsewhere.
                let is_mappable = self
                    .listeners
                    .iter()
                    .zip(listed.listeners)
                    .any(|(rules, is_open)| rules.maps_certificates && is_open);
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
    use crate::protocol::Credentials;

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
