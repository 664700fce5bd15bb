//! Brings a shard and its connections under new settings, a slice at a time.
//!
//! Each connection is judged again by the credentials that it gave. One that fails, or whose user has moved to another
//! account, is closed. One that stays loses the subscriptions that it could no longer make.

use std::sync::Arc;

use tracing::info;

use super::conn::connections::Connections;
use super::{Settings, Shard};
use crate::auth::User;
use crate::base::ids::{AccountId, ConnId};
use crate::protocol::{CloseReason, ProtocolError, Refusal};
use crate::transport::ListenerKind;

const SLOTS_PER_STEP_MAX: usize = 128;

pub(crate) struct Reload {
    settings: Option<Arc<Settings>>,
    next_slot: usize,
}

impl Reload {
    pub fn new(settings: Arc<Settings>) -> Self {
        Self { settings: Some(settings), next_slot: 0 }
    }

    /// Returns whether it is done.
    pub fn step(&mut self, shard: &mut Shard) -> bool {
        let connections = &mut shard.dispatcher.connections;
        self.settings.take().into_iter().for_each(|settings| connections.adopt(settings));
        let end = connections.table.capacity().min(self.next_slot + SLOTS_PER_STEP_MAX);
        for slot in std::mem::replace(&mut self.next_slot, end)..end {
            if connections.table.contains(slot) {
                connections.check_pin(ConnId(slot as u32));
            }
            let Some(conn) = connections.table.get(slot) else { continue };
            // One that has yet to log in will do so under the new settings.
            if conn.membership().is_some() && conn.takes_input() && conn.listener_kind != ListenerKind::Internal {
                connections.judge(ConnId(slot as u32));
            }
        }
        end == connections.table.capacity() && shard.follow_accounts()
    }
}

impl Connections {
    pub(super) fn readmit(&mut self, id: ConnId, user: Option<Arc<User>>) {
        let conn = &mut self.table[id.index()];
        if user.as_ref().map_or(AccountId::GLOBAL, |user| user.account) != conn.account {
            return self.close(id, CloseReason::ClientClosed);
        }
        let permissions = user.as_ref().and_then(|user| user.permissions.as_ref());
        let has_changed = conn.permissions().map(|it| &it.settings) != permissions.map(|it| &it.settings);
        conn.user = user;
        let account = self.settings.policy.account(conn.account);
        if conn.permit.as_mut().is_some_and(|permit| account.reclaims(permit)) {
            self.fail(id, ProtocolError::TooManyAccountConnections);
        } else if account.limits.max_subscriptions.is_some_and(|max| conn.sids.len() > max) {
            self.fail(id, ProtocolError::OverSubscribed);
        } else if has_changed {
            self.review_subscriptions(id);
        }
    }

    /// All in one turn, so that nothing is delivered under permissions that have ended.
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
