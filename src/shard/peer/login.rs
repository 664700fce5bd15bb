//! Who one client is: the credentials that it has shown, and the user and the account that they have got it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use crate::accounts::Account;
use crate::auth::{Attempt, Logins, OpenReplies, Permissions, User, Verdict};
use crate::base::ids::AccountId;
use crate::base::permits::ConnectionPermit;
use crate::protocol::Credentials;
use crate::subject::Walk;
use crate::transport::ListenerKind;

/// The default is a client of `$G` that need not log in.
#[derive(Default)]
pub struct Login {
    account: AccountId,
    /// `None` until the client has logged in, and where no login is needed.
    user: Option<Arc<User>>,
    /// Set while the client has yet to log in.
    deadline: Option<Instant>,
    /// `None` if the client has shown no credentials.
    attempt: Option<Box<Attempt>>,
    /// Counts the client's `CONNECT`s, so that the check of one is not taken for that of the next.
    serial: u32,
    permit: Option<ConnectionPermit>,
    /// As in nats-server, denials apply to the subjects of streams' messages once a wildcard has overlapped one.
    hides_stored: bool,
    /// The reply subjects that `allow_responses` has opened to the client.
    open_replies: Option<Box<OpenReplies>>,
}

impl Login {
    #[inline]
    pub(super) fn account(&self) -> AccountId {
        self.account
    }

    /// The user that the client last logged in as.
    pub fn user(&self) -> Option<&Arc<User>> {
        self.user.as_ref()
    }

    /// The same, except while the client logs in again, when it is no longer that user.
    pub fn admitted_user(&self) -> Option<&User> {
        self.user.as_deref().filter(|_| self.deadline.is_none())
    }

    #[inline]
    pub(super) fn permissions(&self) -> Option<&Permissions> {
        self.user.as_ref()?.permissions.as_ref()
    }

    pub fn credentials(&self) -> Option<&Credentials> {
        self.attempt.as_ref().map(|attempt| &attempt.credentials)
    }

    /// The key of the trusted proxy that the client came through.
    pub fn proxy(&self) -> Option<&str> {
        self.attempt.as_ref()?.proxy()
    }

    #[inline]
    pub(super) fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    pub(super) fn set_deadline(&mut self, deadline: Option<Instant>) {
        self.deadline = deadline;
    }

    pub(super) fn serial(&self) -> u32 {
        self.serial
    }

    /// Takes what earlier `CONNECT`s gave, for a later one to change.
    pub(super) fn take_credentials(&mut self) -> Credentials {
        self.attempt.take().map(|attempt| attempt.credentials).unwrap_or_default()
    }

    /// Begins to log in with these credentials. The client keeps nothing that an earlier login has earned it.
    pub(super) fn begin(&mut self, credentials: Credentials, deadline: Instant) {
        *self = Self {
            account: self.account,
            user: self.user.take(),
            deadline: Some(deadline),
            attempt: (credentials != Credentials::default()).then(|| Box::new(Attempt::new(credentials))),
            serial: self.serial.wrapping_add(1),
            ..Self::default()
        };
    }

    /// Judges the credentials, together with the user that the client's certificate names.
    pub(super) fn judge(&mut self, logins: &Logins, listener: ListenerKind, certificate_user: Option<&str>) -> Verdict {
        if certificate_user.is_some() || self.attempt.is_some() {
            self.attempt_mut().certificate_user = certificate_user.map(str::to_owned);
        }
        logins.judge(self.attempt.as_deref().unwrap_or(&Attempt::default()), listener)
    }

    /// Where a check notes what it has found.
    pub(super) fn attempt_mut(&mut self) -> &mut Attempt {
        self.attempt.get_or_insert_default()
    }

    /// Tells a check that has yet to run that the client has probably given up.
    pub(super) fn note_departure(&self) {
        if let Some(attempt) = &self.attempt {
            attempt.has_left.store(true, Relaxed);
        }
    }

    /// Ends the login as this user, whose account is given. Returns false if the account has no room for the client.
    pub(super) fn admit(&mut self, user: Option<Arc<User>>, account: &Account) -> bool {
        self.admit_uncounted(user);
        self.permit = account.take_permit();
        self.permit.is_some()
    }

    /// The same for a link, which is not among its account's connections.
    pub(super) fn admit_uncounted(&mut self, user: Option<Arc<User>>) {
        self.deadline = None;
        self.account = account_of(user.as_deref());
        self.user = user;
    }

    /// Takes a later version of the user, in the same account. Returns whether its permissions differ.
    pub(super) fn replace_user(&mut self, user: Option<Arc<User>>) -> bool {
        let permissions = user.as_ref().and_then(|user| user.permissions.as_ref());
        let has_changed = self.permissions().map(|it| &it.settings) != permissions.map(|it| &it.settings);
        self.user = user;
        self.hides_stored &= !has_changed;
        has_changed
    }

    /// Gives up the client's place if its account has too many connections, and returns whether it did.
    pub(super) fn leave_if_excess(&mut self, account: &Account) -> bool {
        self.permit.as_mut().is_some_and(|permit| account.revoke_if_excess(permit))
    }

    /// Stops counting the client against its account's `max_connections`.
    pub fn release_permit(&mut self) {
        self.permit = None;
    }

    pub(super) fn hides_stored(&self) -> bool {
        self.hides_stored
    }

    pub(super) fn hide_stored(&mut self) {
        self.hides_stored = true;
    }

    /// Whether the client may publish to this subject. A response that only `allow_responses` permits is counted.
    #[inline]
    pub(super) fn may_publish(&mut self, subject: &[u8], now: Instant, walk: &mut Walk) -> bool {
        let Some(permissions) = self.user.as_ref().and_then(|user| user.permissions.as_ref()) else { return true };
        permissions.may_publish(subject, walk) || self.may_respond(subject, now)
    }

    /// Whether `allow_responses` has opened this subject. If so, the response is counted.
    pub(super) fn may_respond(&mut self, subject: &[u8], now: Instant) -> bool {
        let allowance = self.permissions().and_then(Permissions::responses);
        self.open_replies.as_mut().zip(allowance).is_some_and(|(replies, it)| replies.spend(now, subject, it))
    }

    /// Call when the client is sent a request. With `allow_responses`, it may then publish to the reply subject.
    pub(super) fn note_request(&mut self, reply: &[u8], now: Instant, walk: &mut Walk) {
        if let Some(permissions) = self.permissions()
            && let Some(allowance) = permissions.responses()
            && !permissions.may_publish(reply, walk)
        {
            self.open_replies.get_or_insert_default().open(now, reply, allowance);
        }
    }
}

/// A client without a user is in `$G`.
pub fn account_of(user: Option<&User>) -> AccountId {
    user.map_or(AccountId::GLOBAL, |user| user.account)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::accounts::Accounts;
    use crate::config::read_in_memory;
    use crate::sublist::Sublist;

    const CONFIG: &str = "accounts { A: {
        limits: {max_conn: 1}, users: [{user: ann, password: pw, permissions: {allow_responses: true}}]
    } }";

    struct Broker {
        accounts: Accounts,
        logins: Logins,
        now: Instant,
    }

    impl Broker {
        fn new() -> Self {
            let (config, sublist) = (read_in_memory(CONFIG.as_bytes()).unwrap(), Arc::new(Sublist::new(1)));
            let logins = Logins::new(&config, &sublist, None);
            Self { accounts: Accounts::new(&config, sublist), logins, now: Instant::now() }
        }

        fn log_in(&self, login: &mut Login) -> bool {
            login.begin(Credentials { user: "ann".into(), password: "pw".into(), ..Credentials::default() }, self.now);
            assert!(login.admitted_user().is_none());
            let Verdict::Admit(user) = login.judge(&self.logins, ListenerKind::Tcp, None) else { panic!("refused") };
            let account = self.accounts.table().get(account_of(user.as_deref()));
            login.admit(user, account)
        }
    }

    #[test]
    fn a_client_counts_once_against_its_account_however_often_it_logs_in() {
        let (broker, mut first, mut second) = (Broker::new(), Login::default(), Login::default());
        assert!(broker.log_in(&mut first) && broker.log_in(&mut first));
        assert!(!broker.log_in(&mut second));
        first.release_permit();
        assert!(broker.log_in(&mut second));
    }

    #[test]
    fn a_request_opens_its_reply_subject_for_one_response_and_for_this_login_only() {
        let (broker, mut login, walk) = (Broker::new(), Login::default(), &mut Walk::default());
        broker.log_in(&mut login);
        [b"one", b"two"].into_iter().for_each(|reply| login.note_request(reply, broker.now, walk));
        assert_eq!([(); 2].map(|()| login.may_publish(b"one", broker.now, walk)), [true, false]);
        broker.log_in(&mut login);
        assert!(!login.may_publish(b"two", broker.now, walk));
    }
}
