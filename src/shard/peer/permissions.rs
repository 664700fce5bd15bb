//! Applies a user's permissions to what its connection publishes and receives.

use std::sync::Arc;

use crate::base::ids::{ConnId, SubId};
use crate::protocol::Message;
use crate::shard::conn::connections::Connections;
use crate::sublist::Target;

impl Connections {
    /// Counts a response against its allowance, if that is what lets it through.
    pub fn may_publish(&mut self, id: ConnId, subject: &[u8]) -> bool {
        let conn = &mut self.table[id.index()];
        let Some(permissions) = conn.user.as_ref().and_then(|user| user.permissions.as_ref()) else { return true };
        let opened = conn.open_replies.as_mut().zip(permissions.responses());
        permissions.may_publish(subject, &mut self.walk)
            || opened.is_some_and(|(replies, allowance)| replies.spend(self.now, subject, allowance))
    }

    /// Makes a subscription's deliveries follow its user's present permissions.
    pub fn screen(&mut self, id: ConnId, sub_id: SubId) {
        let (target, conn) = (Target { conn: self.address(id), sub: sub_id }, &self.table[id.index()]);
        let sub = self.subs.get_mut(sub_id).expect("the caller has it");
        let deny_filter =
            conn.permissions().and_then(|it| it.deny_filter(&sub.filter, sub.group(), conn.hides_stored)).map(Arc::new);
        if !conn.hides_stored && deny_filter.as_ref().is_some_and(|deny_filter| !deny_filter.deny.is_empty()) {
            self.table[id.index()].hides_stored = true;
            return self.subs.ids(&self.table[id.index()].sids).into_iter().for_each(|each| self.screen(id, each));
        }
        if sub.group().is_some() && sub.deny_filter() != deny_filter.as_deref() {
            self.shared
                .sublist
                .change_member(conn.account, &sub.filter, target, |it| it.deny_filter = deny_filter.clone());
        }
        sub.set_screen(deny_filter, conn.permissions().is_some_and(|it| it.responses().is_some()));
    }

    /// For a screened subscription: whether it may have this message, whose reply subject its user may then answer.
    #[inline(never)]
    pub fn passes_screen(&mut self, sub_id: SubId, message: &Message<'_>, forwarded_to: Option<&[u8]>) -> bool {
        let sub = self.subs.get_mut(sub_id).expect("the caller found it");
        if sub.deny_filter().is_some_and(|deny_filter| !deny_filter.admits(message.subject, forwarded_to)) {
            return false;
        }
        let (conn, reply) = (&mut self.table[sub.conn.index()], message.reply());
        if let Some(permissions) = conn.user.as_ref().and_then(|user| user.permissions.as_ref())
            && let Some(allowance) = permissions.responses()
            && !reply.is_empty()
            && !permissions.may_publish(reply, &mut self.walk)
        {
            conn.open_replies.get_or_insert_default().open(self.now, reply, allowance);
        }
        true
    }
}
