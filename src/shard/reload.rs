//! Brings a shard and its connections under new settings or changed accounts, a slice at a time.
//!
//! A connection is judged again, by the credentials that it gave, only if its user or the rules for logging in have
//! changed. If it fails, or its user has moved to another account, it is closed. If it stays, it loses the
//! subscriptions that it could no longer make. A connection whose account has changed is held to the new limits.

use std::sync::Arc;

use super::conn::connections::Connections;
use super::peer::Login;
use super::{Settings, Shard};
use crate::accounts::AccountChanges;
use crate::base::ids::ConnId;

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
        let end = if concerns_connections { connections.table.slot_count() } else { 0 };
        let mut cost = 0;
        while self.next_slot < end && cost < STEP_COST_MAX {
            let id = connections.table.in_slot(self.next_slot).map(|(id, _)| id);
            let is_reviewed = id.is_some_and(|id| connections.review_if_affected(id, update));
            cost += if is_reviewed { REVIEW_COST } else { 1 };
            self.next_slot += 1;
        }
        self.next_slot >= end && shard.follow_accounts()
    }
}

impl Connections {
    /// Returns whether the update affects the connection's pin, its login or its account's limits.
    fn review_if_affected(&mut self, id: ConnId, update: &Update) -> bool {
        let has_dialled = self.table[id].peer.link().is_some_and(|link| link.dial.is_some());
        if update.settings.is_some() && self.table[id].socket.takes_input() && !has_dialled {
            self.check_pin(id);
            if !self.table[id].socket.takes_input() {
                return true;
            }
        }
        let conn = &self.table[id];
        // A connection that has yet to log in will do so under the new settings.
        if !conn.peer.has_logged_in() || !conn.socket.takes_input() {
            return false;
        }
        let account = conn.peer.account();
        let user = conn.peer.login().and_then(Login::user);
        let has_user_changed = || user.is_some_and(|user| !self.settings.logins.still_has(user));
        if !has_dialled && (update.have_login_rules_changed || update.settings.is_some() && has_user_changed()) {
            self.judge(id);
        } else if update.accounts.affect_connections_of(account) {
            self.enforce_account_limits(id);
        } else {
            return false;
        }
        true
    }
}
