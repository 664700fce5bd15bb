//! Brings a shard and its connections under new settings or changed accounts, a slice at a time.
//!
//! A connection is judged again, by the credentials that it gave, only if its user or the rules for logging in have
//! changed. If it fails, or its user has moved to another account, it is closed. If it stays, it loses the
//! subscriptions that it could no longer make. A connection whose account has changed is held to the new limits.

use std::sync::Arc;

use tracing::info;

use super::conn::connections::Connections;
use super::{Settings, Shard};
use crate::accounts::AccountChanges;
use crate::auth::User;
use crate::base::ids::{AccountId, ConnId};
use crate::protocol::{CloseReason, ProtocolError, Refusal};
use crate::transport::ListenerKind;

/// The work of one step. Looking at a slot costs 1.
const STEP_COST_MAX: usize = 2048;
const REVIEW_COST: usize = 16;

/// A change that every shard must take up, through a [`Reload`] of its own.
pub(crate) struct Update {
    /// `None` if only accounts have changed.
    pub settings: Option<Arc<Settings>>,
    /// Any connection's login may now be judged differently, whoever its user is.
    pub have_login_rules_changed: bool,
    pub accounts: AccountChanges,
}

/// One shard's progress through an [`Update`].
pub(crate) struct Reload {
    update: Arc<Update>,
    has_begun: bool,
    next_slot: usize,
}

impl Reload {
    pub fn new(update: Arc<Update>) -> Self {
        Self { update, has_begun: false, next_slot: 0 }
    }

    /// Takes one short step, and returns whether the reload is done. The first step puts the whole update in force for
    /// new messages and logins.
    pub fn step(&mut self, shard: &mut Shard) -> bool {
        let (connections, update) = (&mut shard.dispatcher.connections, &*self.update);
        if !std::mem::replace(&mut self.has_begun, true) {
            Arc::make_mut(&mut connections.accounts).apply(&update.accounts);
            if let Some(settings) = &update.settings {
                connections.adopt(Arc::clone(settings));
            }
        }
        let concerns_connections = update.settings.is_some() || update.accounts.affect_any_connection();
        let end = if concerns_connections { connections.table.capacity() } else { 0 };
        let mut cost = 0;
        while self.next_slot < end && cost < STEP_COST_MAX {
            let is_reviewed = connections.table.contains(self.next_slot)
                && connections.review_if_affected(ConnId(self.next_slot as u32), update);
            cost += if is_reviewed { REVIEW_COST } else { 1 };
            self.next_slot += 1;
        }
        self.next_slot >= end && shard.follow_accounts()
    }
}

impl Connections {
    /// Returns whether the update affects the connection's login or its account's limits.
    fn review_if_affected(&mut self, id: ConnId, update: &Update) -> bool {
        if update.settings.is_some() {
            self.check_pin(id);
        }
        let conn = &self.table[id.index()];
        // A connection that has yet to log in will do so under the new settings.
        let is_open_client = conn.takes_input() && conn.listener_kind != ListenerKind::Internal;
        let Some(account) = conn.membership().filter(|_| is_open_client) else { return false };
        let has_user_changed = || conn.user.as_ref().is_some_and(|user| !self.settings.logins.still_has(user));
        if update.have_login_rules_changed || update.settings.is_some() && has_user_changed() {
            self.judge(id);
        } else if update.accounts.affect_connections_of(account) {
            self.enforce_account_limits(id);
        } else {
            return false;
        }
        true
    }

    /// Keeps a connection that has been judged again, if it is still in the same account and within its limits.
    pub(super) fn readmit(&mut self, id: ConnId, user: Option<Arc<User>>) {
        let conn = &mut self.table[id.index()];
        if user.as_ref().map_or(AccountId::GLOBAL, |user| user.account) != conn.account {
            return self.close(id, CloseReason::ClientClosed);
        }
        let permissions = user.as_ref().and_then(|user| user.permissions.as_ref());
        let has_changed = conn.permissions().map(|it| &it.settings) != permissions.map(|it| &it.settings);
        conn.user = user;
        if self.enforce_account_limits(id) && has_changed {
            self.review_subscriptions(id);
        }
    }

    /// Closes the connection if its account has gone or has no room for it. Returns whether it stays.
    fn enforce_account_limits(&mut self, id: ConnId) -> bool {
        let conn = &mut self.table[id.index()];
        let account = self.accounts.get(conn.account);
        if !account.exists {
            self.close(id, CloseReason::ClientClosed);
        } else if conn.permit.as_mut().is_some_and(|permit| account.revoke_if_excess(permit)) {
            self.fail(id, ProtocolError::TooManyAccountConnections);
        } else if account.limits.max_subscriptions.is_some_and(|max| conn.sids.len() > max) {
            self.fail(id, ProtocolError::OverSubscribed);
        } else {
            return true;
        }
        false
    }

    /// Reviews them all in one turn, so that nothing is delivered under permissions that have ended.
    fn review_subscriptions(&mut self, id: ConnId) {
        self.table[id.index()].hides_stored = false;
        for sub_id in self.subs.ids(&self.table[id.index()].sids) {
            let (sub, conn) = (self.subs.get_mut(sub_id).expect("it was just listed"), &self.table[id.index()]);
            if conn.permissions().is_none_or(|it| it.may_subscribe(&sub.filter, sub.group(), &mut self.walk)) {
                self.screen(id, sub_id);
                continue;
            }
            let (filter, group, sid) = (sub.filter.clone(), sub.group().map(<[u8]>::to_vec), sub.sid.bytes().to_vec());
            let refusal = Refusal::Revoked(&filter, group.as_deref(), &sid);
            info!("{conn} - Removed a subscription that is no longer authorized: {refusal}");
            self.unsubscribe(id, sub_id);
            self.refuse(id, refusal);
        }
    }
}
