//! Applies a user's permissions to what its connection receives.

use std::sync::Arc;

use tracing::info;

use super::Login;
use crate::base::ids::{ConnId, SubId};
use crate::protocol::{Message, Refusal};
use crate::shard::conn::connections::Connections;
use crate::sublist::Target;

impl Connections {
    /// Makes a subscription's deliveries follow its user's present permissions.
    pub fn restrict(&mut self, id: ConnId, sub_id: SubId) {
        let (target, peer) = (Target { conn: self.address(id), sub: sub_id }, &mut self.table[id].peer);
        let sub = self.subs.get_mut(sub_id).expect("the caller has it");
        let hides_stored = peer.login().is_some_and(Login::hides_stored);
        let deny_filter =
            peer.permissions().and_then(|it| it.deny_filter(&sub.filter, sub.group(), hides_stored)).map(Arc::new);
        if !hides_stored
            && deny_filter.as_ref().is_some_and(|deny_filter| !deny_filter.deny.is_empty())
            && let Some(login) = peer.login_mut()
        {
            login.hide_stored();
            return self.subs.ids(&peer.session().sids).into_iter().for_each(|each| self.restrict(id, each));
        }
        if sub.group().is_some() && sub.deny_filter() != deny_filter.as_deref() {
            let sublist = &self.shared.sublist;
            sublist.change_member(peer.account(), &sub.filter, target, |it| it.deny_filter = deny_filter.clone());
        }
        sub.restrict(deny_filter, peer.permissions().is_some_and(|it| it.responses().is_some()));
    }

    /// Returns whether a restricted subscription may have this message. If so, its user may answer the message.
    #[inline(never)]
    pub(super) fn permit_delivery(
        &mut self,
        sub_id: SubId,
        message: &Message<'_>,
        forwarded_to: Option<&[u8]>,
    ) -> bool {
        let sub = self.subs.get_mut(sub_id).expect("the caller found it");
        if sub.deny_filter().is_some_and(|deny_filter| !deny_filter.admits(message.subject, forwarded_to)) {
            return false;
        }
        if let Some(login) = self.table[sub.conn].peer.login_mut().filter(|_| !message.reply().is_empty()) {
            login.note_request(message.reply(), self.now, &mut self.walk);
        }
        true
    }

    /// Applies changed permissions to all of a connection's subscriptions. That takes one turn, so that nothing is
    /// delivered under permissions that have ended.
    pub(super) fn review_subscriptions(&mut self, id: ConnId) {
        for sub_id in self.subs.ids(&self.table[id].peer.session().sids) {
            let (sub, conn) = (self.subs.get_mut(sub_id).expect("it was just listed"), &self.table[id]);
            if conn.peer.permissions().is_none_or(|it| it.may_subscribe(&sub.filter, sub.group(), &mut self.walk)) {
                self.restrict(id, sub_id);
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
