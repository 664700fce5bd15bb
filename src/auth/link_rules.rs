//! What the port of routes, gateways or leaf nodes asks of the servers that connect to it.

use std::sync::Arc;
use std::time::Duration;

use hashbrown::HashMap;

use super::attempt::{Attempt, REJECTED, Rejection, Verdict, require};
use super::listed_user::ListedUser;
use super::user::User;
use crate::config::{LinkListener, LinkUrl, Links, Tls};
use crate::sublist::Sublist;
use crate::transport::{Directory, Identity, ListenerKind};

const TIMEOUT: Duration = Duration::from_secs(2);

/// How long a connection has to log in, if the config gives no time.
pub fn usual_timeout(tls: Option<&Tls>) -> Duration {
    tls.map_or(TIMEOUT, |tls| tls.timeout + Duration::from_secs(1))
}

/// The rules of each port that is open.
pub struct LinkPorts {
    route: Option<LinkRules>,
    gateway: Option<LinkRules>,
    leaf: Option<LinkRules>,
}

impl LinkPorts {
    pub fn new(links: &Links, sublist: &Sublist, before: Option<&Self>) -> Self {
        let before = |kind| before.and_then(|before| before.rules(kind));
        let route = links.cluster.as_ref().map(|cluster| {
            LinkRules::new(&cluster.listener, cluster.routes.iter(), sublist, before(ListenerKind::Route))
        });
        let gateway = links.gateway.as_ref().map(|gateway| {
            let urls = gateway.remotes.iter().flat_map(|remote| &remote.urls).chain(&gateway.own_urls);
            LinkRules::new(&gateway.listener, urls, sublist, before(ListenerKind::Gateway))
        });
        let leaf = links.leafnodes.listener.as_ref().map(|listener| {
            let before = before(ListenerKind::Leaf);
            let default_user = links.leafnodes.default_account.as_ref().map(|name| {
                let account = sublist.account_id(name);
                let same = before.and_then(|before| before.default_user()).filter(|user| user.account == account);
                let label = format!("{name}/leafnode");
                same.unwrap_or_else(|| Arc::new(User { name: String::new(), label, account, permissions: None }))
            });
            LinkRules { default_user, ..LinkRules::new(listener, [].iter(), sublist, before) }
        });
        Self { route, gateway, leaf }
    }

    /// `None` for clients, and for a port that is not open.
    pub fn rules(&self, listener_kind: ListenerKind) -> Option<&LinkRules> {
        match listener_kind {
            ListenerKind::Route => self.route.as_ref(),
            ListenerKind::Gateway => self.gateway.as_ref(),
            ListenerKind::Leaf | ListenerKind::LeafWebSocket => self.leaf.as_ref(),
            ListenerKind::Tcp | ListenerKind::Unix | ListenerKind::WebSocket | ListenerKind::Internal => None,
        }
    }

    fn each(&self) -> [Option<&LinkRules>; 3] {
        [self.route.as_ref(), self.gateway.as_ref(), self.leaf.as_ref()]
    }

    pub fn judges_like(&self, other: &Self) -> bool {
        self.each().into_iter().zip(other.each()).all(|pair| match pair {
            (Some(one), Some(other)) => one.judges_like(other),
            (one, other) => one.is_none() && other.is_none(),
        })
    }

    /// The users of that name on every port. The empty name finds the user of leaf nodes that need no login.
    pub fn users_named(&self, name: &str) -> impl Iterator<Item = &Arc<User>> {
        self.each().into_iter().flatten().filter_map(move |rules| match name {
            "" => rules.default_user.as_ref(),
            _ => rules.users.get(name).map(|listed| &listed.user),
        })
    }
}

pub struct LinkRules {
    /// By name or nkey.
    users: HashMap<String, Arc<ListedUser>>,
    maps_certificates: bool,
    /// The hosts of the configured URLs, if a certificate may name one of those.
    known_hosts: Option<Vec<String>>,
    /// Binds leaf nodes that need no login to an account other than `$G`.
    default_user: Option<Arc<User>>,
    timeout: Duration,
}

impl LinkRules {
    fn new<'a>(
        listener: &LinkListener,
        urls: impl Iterator<Item = &'a LinkUrl>,
        sublist: &Sublist,
        before: Option<&Self>,
    ) -> Self {
        let tls = listener.tls.as_ref();
        let users = listener.users.iter().map(|user| {
            (user.name.clone(), ListedUser::new(user, sublist, before.and_then(|before| before.users.get(&user.name))))
        });
        Self {
            users: users.collect(),
            maps_certificates: tls.is_some_and(|tls| tls.verify_and_map),
            known_hosts: tls.filter(|tls| tls.checks_known_urls).map(|_| urls.map(|url| url.host.clone()).collect()),
            default_user: None,
            timeout: listener.auth_timeout.unwrap_or_else(|| usual_timeout(tls)),
        }
    }

    pub fn has_users(&self) -> bool {
        !self.users.is_empty()
    }

    pub fn default_user(&self) -> Option<Arc<User>> {
        self.default_user.clone()
    }

    pub fn timeout(&self) -> Duration {
        self.timeout
    }

    fn judges_like(&self, other: &Self) -> bool {
        let Self { users, maps_certificates, known_hosts, default_user, timeout: _ } = self;
        // Any user that comes or goes may be the one that a certificate names.
        let has_the_same_names =
            || users.len() == other.users.len() && users.keys().all(|name| other.users.contains_key(name));
        (maps_certificates, known_hosts) == (&other.maps_certificates, &other.known_hosts)
            && (users.is_empty(), default_user.is_some()) == (other.users.is_empty(), other.default_user.is_some())
            && (!maps_certificates || has_the_same_names())
    }

    /// The user, or else the known host, that a certificate names.
    pub fn certificate_user(&self, identity: &Identity) -> Option<&str> {
        // As in nats-server, the order of a distinguished name's parts counts here.
        let named = |name: &str| self.users.get_key_value(name).filter(|_| self.maps_certificates).map(|it| it.0);
        let user = identity.find_user(&Directory::new([].into_iter()), named);
        user.or_else(|| self.known_hosts.iter().flatten().find(|host| identity.is_for_host(host))).map(String::as_str)
    }

    /// Judges a route or a gateway. Where a certificate decides, no password is asked for.
    pub fn identify_server(&self, attempt: &Attempt) -> Result<Option<Arc<User>>, Verdict> {
        if self.maps_certificates || self.known_hosts.is_some() {
            let name = attempt.certificate_user.as_ref().ok_or(REJECTED)?;
            Ok(self.users.get(name).map(|listed| Arc::clone(&listed.user)))
        } else if self.has_users() {
            self.identify_user(attempt, false).map(Some)
        } else {
            Ok(None)
        }
    }

    /// Judges a server that must be one of this port's users.
    pub fn identify_user(&self, attempt: &Attempt, is_proxied: bool) -> Result<Arc<User>, Verdict> {
        let given = &attempt.credentials;
        let name = if self.maps_certificates { attempt.certificate_user.as_ref() } else { Some(&given.user) };
        let by_name = name.and_then(|name| self.users.get(name)).filter(|listed| listed.password.is_some());
        let by_nkey = self.users.get(&given.nkey).filter(|listed| listed.password.is_none());
        let listed = by_name.or(by_nkey).ok_or(REJECTED)?;
        if listed.config.proxy_required && !is_proxied {
            return Err(Verdict::Reject(Rejection::ProxyRequired));
        }
        match &listed.password {
            Some(password) => attempt.prove(password, &given.password)?,
            None => require(!given.signature.is_empty()).and_then(|()| attempt.prove_nkey())?,
        }
        Ok(Arc::clone(&listed.user))
    }
}

#[cfg(test)]
mod tests {
    use base64::Engine;
    use base64::prelude::BASE64_URL_SAFE_NO_PAD;

    use super::*;
    use crate::auth::Logins;
    use crate::config::read_in_memory;
    use crate::protocol::Credentials;
    use crate::transport::ListenerKind::{Gateway, Leaf, LeafWebSocket, Route, Tcp};

    const TLS: &str = "cert_file: c, key_file: k";

    fn logins(text: &str) -> Logins {
        Logins::new(&read_in_memory(text.as_bytes()).unwrap(), &Sublist::new(1), None)
    }

    fn login(user: &str, password: &str) -> Attempt {
        Attempt::new(Credentials { user: user.into(), password: password.into(), ..Credentials::default() })
    }

    fn certified(name: &str) -> Attempt {
        let mut attempt = Attempt::default();
        attempt.certificate_user = Some(name.into());
        attempt
    }

    /// The label of the admitted user, `anybody` or `rejected`.
    fn outcome(logins: &Logins, mut attempt: Attempt, kind: ListenerKind) -> String {
        loop {
            match logins.judge(&attempt, kind) {
                Verdict::Admit(user) => return user.map_or("anybody".into(), |user| user.label.clone()),
                Verdict::Reject(_) => return "rejected".into(),
                Verdict::Wait(check) => check.run("nonce")(&mut attempt),
            }
        }
    }

    #[test]
    fn routes_and_gateways_know_only_their_own_user() {
        let hash = bcrypt::hash("pw", 4).unwrap();
        let logins = logins(&format!(
            "authorization {{ user: c, password: pw, proxy_required: true }}, gateway {{ name: A, port: 2 }}
            cluster {{ port: 1, authorization {{ user: r, password: '{hash}', timeout: 7 }} }}"
        ));
        assert_eq!(outcome(&logins, login("r", "pw"), Route), "$G/user:r");
        for attempt in [login("r", "no"), login("c", "pw"), login("", "")] {
            assert_eq!(outcome(&logins, attempt, Route), "rejected");
        }
        assert_eq!(outcome(&logins, login("r", "pw"), Tcp), "rejected");
        assert_eq!(outcome(&logins, login("x", "y"), Gateway), "anybody");
        assert_eq!([Route, Gateway].map(|kind| logins.timeout(kind).unwrap().as_secs()), [7, 2]);
        assert_eq!([Route, Gateway].map(|kind| logins.need_credentials(kind)), [true, false]);
    }

    #[test]
    fn a_port_that_is_not_open_admits_nobody() {
        for kind in [Route, Gateway, Leaf, LeafWebSocket] {
            assert_eq!(outcome(&logins(""), Attempt::default(), kind), "rejected");
        }
    }

    #[test]
    fn a_certificate_must_name_the_user_or_a_known_host() {
        let text = format!(
            "cluster {{ port: 1, routes: ['a.b.c:1'], authorization {{ user: r, password: pw }}
                tls {{ {TLS}, verify_and_map: true, verify_cert_and_check_known_urls: true }} }}"
        );
        assert_eq!(outcome(&logins(&text), certified("r"), Route), "$G/user:r");
        assert_eq!(outcome(&logins(&text), certified("a.b.c"), Route), "anybody");
        assert_eq!(outcome(&logins(&text), login("r", "pw"), Route), "rejected");
    }

    #[test]
    fn the_users_of_the_leaf_port_replace_those_of_clients() {
        let text = |tls: &str| {
            format!(
                "accounts {{ A {{ users: [{{user: c, password: pw}}] }} }}, leaf {{ port: 1\n {tls}
                authorization {{ users: [{{user: l, password: pw, account: A}}, {{user: m}}] }} }}"
            )
        };
        let plain = logins(&text(""));
        for kind in [Leaf, LeafWebSocket] {
            assert_eq!(outcome(&plain, login("l", "pw"), kind), "A/user:l");
            assert_eq!(outcome(&plain, login("c", "pw"), kind), "rejected");
        }
        assert_eq!(outcome(&plain, login("l", "pw"), Tcp), "rejected");
        let mapped = logins(&text(&format!("tls {{ {TLS}, verify_and_map: true }}")));
        assert_eq!(outcome(&mapped, certified("m"), Leaf), "$G/user:m");
        assert_eq!(outcome(&mapped, login("m", ""), Leaf), "rejected");
    }

    #[test]
    fn a_leaf_node_proves_its_nkey() {
        let pair = nkeys::KeyPair::new_user();
        let nkey = pair.public_key();
        let logins = logins(&format!("leaf {{ port: 1, authorization {{ nkey: {nkey} }} }}"));
        let signed = |text: &str| {
            let signature = BASE64_URL_SAFE_NO_PAD.encode(pair.sign(text.as_bytes()).unwrap());
            Attempt::new(Credentials { nkey: nkey.clone(), signature, ..Credentials::default() })
        };
        assert_eq!(outcome(&logins, signed("nonce"), Leaf), format!("$G/nkey:{nkey}"));
        assert_eq!(outcome(&logins, signed("other"), Leaf), "rejected");
        assert_eq!(outcome(&logins, login(&nkey, ""), Leaf), "rejected");
    }

    #[test]
    fn without_users_of_its_own_the_leaf_port_takes_those_of_clients() {
        let logins = logins(
            "leaf { port: 1 }, no_auth_user: a, ws { port: 2, no_tls: true, no_auth_user: b }
            accounts { A { users: [{user: a}, {user: b}, {user: l, password: pw, clients: LEAFNODE}] } }",
        );
        let outcomes =
            |user, password| [Tcp, Leaf, LeafWebSocket].map(|it| outcome(&logins, login(user, password), it));
        assert_eq!(outcomes("l", "pw"), ["rejected", "A/user:l", "rejected"]);
        assert_eq!(outcomes("", ""), ["A/user:a", "A/user:a", "A/user:b"]);
    }

    #[test]
    fn a_leaf_node_that_needs_no_login_joins_the_account_of_the_block() {
        let text = "accounts: [A], leaf { port: 1, authorization { account: A } }";
        assert_eq!(outcome(&logins(text), Attempt::default(), Leaf), "A/leafnode");
        assert_eq!(outcome(&logins("leaf { port: 1 }"), Attempt::default(), Leaf), "anybody");
    }

    #[test]
    fn a_reload_notices_what_concerns_a_link() {
        let sublist = Sublist::new(1);
        let build = |users: &str, before: Option<&Logins>| {
            let text = format!("leaf {{ port: 1, authorization {{ users: [{users}] }} }}");
            Logins::new(&read_in_memory(text.as_bytes()).unwrap(), &sublist, before)
        };
        let before = build("{user: l, password: pw}", None);
        let Verdict::Admit(Some(user)) = before.judge(&login("l", "pw"), Leaf) else { panic!("l should be admitted") };
        for (users, expected) in [
            ("{user: l, password: pw}, {user: m}", (true, true, false)),
            ("{user: l, password: other}", (true, false, false)),
            ("{user: m}", (true, false, true)),
            ("", (false, false, true)),
        ] {
            let after = build(users, Some(&before));
            let found = (after.has_the_rules_of(&before), after.still_has(&user), after.has_lost(Some(&user)));
            assert_eq!(found, expected, "{users}");
        }
    }
}
