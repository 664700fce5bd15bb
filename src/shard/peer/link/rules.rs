//! Which subjects may cross one link, in each direction.
//!
//! Interest is passed on, and taken, as nats-server does it. Each message is then checked as well, since a wildcard may
//! reach further than the rules, and since the other server need not keep to what it was told.

use std::sync::Arc;

use crate::auth::Permissions;
use crate::cluster::LinkKind;
use crate::config::{self, SubjectRules};
use crate::protocol::link::{ROUTED_REPLY_PREFIX, ReplyRoute};
use crate::shard::dispatch::crossing::SERVICE_REPLY_PREFIX;
use crate::subject::{DenyFilter, Walk, filters_overlap, is_subset, is_valid_literal};
use crate::sublist::announced::LOOP_DETECTION_PREFIX;

/// The default lets everything cross.
#[derive(Default)]
pub struct LinkRules(Option<Box<Rules>>);

struct Rules {
    /// To publish is to send to this server, and to subscribe is to be sent to.
    permissions: Permissions,
    /// What a plain interest in everything may be sent.
    outbound: Option<DenyFilter>,
    /// No rule concerns a subject unless it starts with `$`, as on a leaf link that only keeps JetStream's API local.
    are_only_for_system_subjects: bool,
    is_of_leaf_link: bool,
}

fn filter_in(entry: &str) -> &[u8] {
    entry.split_ascii_whitespace().next().unwrap_or_default().as_bytes()
}

/// The servers' own subscriptions on a leaf link, which no permission stops.
fn is_plumbing(filter: &[u8]) -> bool {
    filter.starts_with(LOOP_DETECTION_PREFIX) || filter.starts_with(ROUTED_REPLY_PREFIX)
}

impl LinkRules {
    pub fn new(kind: LinkKind, settings: &config::Permissions) -> Self {
        let config::Permissions { publish, subscribe, responses } = settings;
        let is_open = |rules: &SubjectRules| rules.allow.is_none() && responses.is_none();
        let mut denials = publish.deny.iter().chain(&subscribe.deny);
        let allows_the_rest = is_open(publish) && is_open(subscribe);
        if allows_the_rest && denials.clone().next().is_none() {
            return Self(None);
        }
        let permissions = Permissions::new(settings);
        Self(Some(Box::new(Rules {
            outbound: permissions.deny_filter(b">", None, false),
            permissions,
            are_only_for_system_subjects: allows_the_rest && denials.all(|filter| filter.starts_with('$')),
            is_of_leaf_link: kind == LinkKind::Leaf,
        })))
    }

    #[inline(always)]
    fn concerning(&self, subject: &[u8]) -> Option<&Rules> {
        let is_plain = !matches!(subject, [b'$' | b'_' | b'*' | b'>', ..]);
        self.0.as_deref().filter(|rules| !(rules.are_only_for_system_subjects && is_plain))
    }

    /// Whether a subject that starts with neither `$` nor `_` may need a check.
    pub fn reach_plain_subjects(&self) -> bool {
        self.0.as_ref().is_some_and(|rules| !rules.are_only_for_system_subjects)
    }

    pub fn opens_replies(&self) -> bool {
        self.0.as_ref().is_some_and(|rules| rules.permissions.responses().is_some())
    }

    pub fn may_receive(&self, subject: &[u8], walk: &mut Walk) -> bool {
        let subject = ReplyRoute::strip(subject);
        self.concerning(subject).is_none_or(|rules| {
            rules.is_of_leaf_link && subject.starts_with(SERVICE_REPLY_PREFIX)
                || rules.permissions.may_publish(subject, walk)
        })
    }

    /// For a message to plain subscribers. One for a queue group has passed its member's filter.
    #[inline]
    pub fn may_send(&self, subject: &[u8]) -> bool {
        let filter = self.concerning(subject).and_then(|rules| rules.outbound.as_ref());
        filter.is_none_or(|filter| filter.admits(ReplyRoute::strip(subject), None))
    }

    /// Whether the other server is told of an interest here.
    pub fn announces(&self, filter: &[u8], walk: &mut Walk) -> bool {
        let Some(rules) = self.concerning(filter) else { return true };
        if !rules.is_of_leaf_link {
            return rules.permissions.may_publish(filter, walk);
        }
        let SubjectRules { allow, deny } = &rules.permissions.settings.publish;
        let is_allowed = allow.as_ref().is_none_or(|it| it.iter().any(|it| filters_overlap(filter_in(it), filter)));
        is_plumbing(filter)
            || filter.starts_with(SERVICE_REPLY_PREFIX)
            || (is_allowed || self.opens_replies()) && !deny.iter().any(|denied| is_subset(filter, filter_in(denied)))
    }

    /// Whether an interest of the other server counts.
    pub fn accepts(&self, filter: &[u8], group: Option<&[u8]>, walk: &mut Walk) -> bool {
        let Some(Rules { permissions, is_of_leaf_link, .. }) = self.concerning(filter) else { return true };
        let may_reach_any = || {
            let mut denials = permissions.settings.subscribe.deny.iter();
            !is_valid_literal(filter) && !denials.any(|denied| is_subset(filter, denied.as_bytes()))
        };
        permissions.may_subscribe(filter, group, walk) || *is_of_leaf_link && (is_plumbing(filter) || may_reach_any())
    }

    /// What the other server's members of a queue group may not have.
    pub fn member_filter(&self, filter: &[u8], group: &[u8]) -> Option<Arc<DenyFilter>> {
        self.concerning(filter)?.permissions.deny_filter(filter, Some(group), false).map(Arc::new)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rules(kind: LinkKind) -> LinkRules {
        let list = |filters: &[&str]| filters.iter().map(ToString::to_string).collect::<Vec<_>>();
        let publish = SubjectRules { allow: Some(list(&["up.>"])), deny: list(&["up.secret"]) };
        let subscribe = SubjectRules { allow: Some(list(&["down.>", "work q"])), deny: list(&["down.secret"]) };
        LinkRules::new(kind, &config::Permissions { publish, subscribe, responses: None })
    }

    #[test]
    fn a_wildcard_crosses_a_leaf_link_and_draws_only_what_is_allowed() {
        let (rules, walk) = (rules(LinkKind::Leaf), &mut Walk::default());
        assert!(
            rules.announces(b">", walk) && !rules.announces(b"up.secret", walk) && !rules.announces(b"other", walk)
        );
        assert!(rules.accepts(b">", None, walk) && !rules.accepts(b"work", None, walk));
        let sent =
            ["down.a", "down.secret", "work", "_GR_.aaaaaa.bbbbbb.down.secret"].map(|it| rules.may_send(it.as_bytes()));
        assert_eq!(sent, [true, false, false, false]);
        let received = ["up.a", "up.secret", "_R_.a.b", "_GR_.aaaaaa.bbbbbb.other"]
            .map(|it| rules.may_receive(it.as_bytes(), walk));
        assert_eq!(received, [true, false, true, false]);
        assert!(rules.member_filter(b"*", b"q").unwrap().admits(b"work", None));
    }

    #[test]
    fn a_route_takes_and_tells_only_filters_that_its_rules_match() {
        let (rules, walk) = (rules(LinkKind::Route), &mut Walk::default());
        assert!(rules.announces(b"up.*", walk) && !rules.announces(b">", walk));
        assert!(rules.accepts(b"down.*", None, walk) && !rules.accepts(b">", None, walk));
    }
}
