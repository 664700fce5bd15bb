//! What one user may publish, subscribe to and receive.
//!
//! A subscription is accepted or refused as nats-server does it, by matching its filter as if that were a subject.
//! That lets through filters that reach further than the user may see, and those get a [`DenyFilter`].

use std::sync::Arc;

use crate::config::{self, ResponseAllowance};
use crate::subject::{DenyFilter, Trie, Walk, filter_matches, filters_overlap, is_subset};

pub struct Permissions {
    /// As they were configured.
    pub settings: config::Permissions,
    publish: Trie<Listed>,
    publishes_unlisted: bool,
    restricts_publishing: bool,
    subscribe_allow: Option<Vec<Rule>>,
    subscribe_deny: Vec<Rule>,
    denied_to_all_groups: Arc<[Box<[u8]>]>,
    /// Both of those lists, by filter.
    subscribe: Trie<Vec<(Listed, Queue)>>,
}

/// A denial outranks an allowance.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Listed {
    Allowed,
    Denied,
}

struct Rule {
    filter: Box<[u8]>,
    queue: Queue,
}

/// A filter for the names of the queue groups that a rule is limited to.
type Queue = Option<Box<[u8]>>;

impl Rule {
    fn new(entry: &str) -> Self {
        let mut words = entry.split_ascii_whitespace().map(|word| word.as_bytes().into());
        Self { filter: words.next().unwrap_or_default(), queue: words.next() }
    }

    fn applies_to(&self, group: Option<&[u8]>) -> bool {
        self.queue.as_deref().is_none_or(|queue| names(queue, group))
    }
}

fn names(queue: &[u8], group: Option<&[u8]>) -> bool {
    group.is_some_and(|group| group == queue || filter_matches(queue, group))
}

impl Permissions {
    pub fn new(settings: &config::Permissions) -> Self {
        let rules = |entries: &[String]| entries.iter().map(|entry| Rule::new(entry)).collect::<Vec<_>>();
        let (allow, deny) = (settings.publish.allow.as_deref(), &settings.publish.deny);
        let mut publish = Trie::default();
        for (entries, listed) in [(allow.unwrap_or_default(), Listed::Allowed), (deny, Listed::Denied)] {
            rules(entries).iter().for_each(|rule| *publish.get_or_insert_with(&rule.filter, || listed) = listed);
        }
        // As in nats-server, an empty list of subscriptions is no list.
        let subscribe_allow = settings.subscribe.allow.as_deref().filter(|allow| !allow.is_empty()).map(rules);
        let subscribe_deny = rules(&settings.subscribe.deny);
        let mut subscribe = Trie::default();
        let allowed = subscribe_allow.iter().flatten().map(|rule| (rule, Listed::Allowed));
        for (rule, listed) in allowed.chain(subscribe_deny.iter().map(|rule| (rule, Listed::Denied))) {
            subscribe.get_or_insert_with(&rule.filter, Vec::new).push((listed, rule.queue.clone()));
        }
        let publishes_unlisted = allow.is_none() && settings.responses.is_none();
        let restricts_publishing = !publishes_unlisted || !deny.is_empty();
        let settings = settings.clone();
        let denied_to_all_groups =
            subscribe_deny.iter().filter(|it| it.queue.is_none()).map(|it| it.filter.clone()).collect();
        Self {
            settings,
            publish,
            publishes_unlisted,
            restricts_publishing,
            subscribe_allow,
            subscribe_deny,
            denied_to_all_groups,
            subscribe,
        }
    }

    pub fn restricts_publishing(&self) -> bool {
        self.restricts_publishing
    }

    pub fn responses(&self) -> Option<ResponseAllowance> {
        self.settings.responses
    }

    /// Leaves responses aside.
    #[inline]
    pub fn may_publish(&self, subject: &[u8], walk: &mut Walk) -> bool {
        let mut found = None;
        self.publish.for_each_match(subject, walk, |&listed| found = found.max(Some(listed)));
        found.map_or(self.publishes_unlisted, |listed| listed == Listed::Allowed)
    }

    pub fn may_subscribe(&self, filter: &[u8], group: Option<&[u8]>, walk: &mut Walk) -> bool {
        let (mut is_allowed_plainly, mut is_group_allowed, mut is_denied) = (false, None, false);
        self.subscribe.for_each_match(filter, walk, |rules| {
            for (listed, queue) in rules {
                match (listed, queue) {
                    (Listed::Denied, _) => is_denied |= queue.as_deref().is_none_or(|queue| names(queue, group)),
                    (Listed::Allowed, None) => is_allowed_plainly = true,
                    (Listed::Allowed, Some(queue)) => *is_group_allowed.get_or_insert(false) |= names(queue, group),
                }
            }
        });
        // Where any rule for the filter names queue groups, only those groups are open.
        let is_allowed = is_group_allowed.filter(|_| group.is_some()).unwrap_or(is_allowed_plainly);
        (is_allowed || self.subscribe_allow.is_none()) && !is_denied
    }

    /// `None` if the user may see all that the filter matches. With `hides_stored`, the denials also apply to the
    /// subjects of streams' messages, wherever those are delivered.
    pub fn deny_filter(&self, filter: &[u8], group: Option<&[u8]>, hides_stored: bool) -> Option<DenyFilter> {
        let deny_stored = hides_stored.then(|| Arc::clone(&self.denied_to_all_groups));
        // The verdict on a literal subject was exact.
        if !filter.iter().any(|byte| matches!(byte, b'*' | b'>')) {
            return hides_stored.then(|| DenyFilter { deny_stored, ..DenyFilter::default() });
        }
        let touching = |rules: &[Rule]| -> Vec<_> {
            let rules = rules.iter().filter(|rule| rule.applies_to(group) && filters_overlap(&rule.filter, filter));
            rules.map(|rule| rule.filter.clone()).collect()
        };
        let allow = self.subscribe_allow.as_deref().map(touching);
        let allow = allow.filter(|allow| !allow.iter().any(|wide| is_subset(filter, wide)));
        Some(DenyFilter { allow, deny: touching(&self.subscribe_deny), deny_stored })
            .filter(|deny_filter| *deny_filter != DenyFilter::default())
    }
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;
    use crate::config::SubjectRules;
    use crate::subject::{arbitrary, matches_naively};

    fn subscribing(allow: &[&str], deny: &[&str]) -> Permissions {
        let list = |entries: &[&str]| entries.iter().map(|&entry| entry.into()).collect();
        let subscribe = SubjectRules { allow: Some(list(allow)), deny: list(deny) };
        Permissions::new(&config::Permissions { subscribe, ..Default::default() })
    }

    #[test]
    fn no_filter_lets_through_a_subject_that_the_lists_forbid() {
        let walk = &mut Walk::default();
        for seed in 0..3000 {
            let rng = &mut Rng::with_seed(seed);
            let mut list = |len| (0..len).map(|_| arbitrary::filter(rng)).collect::<Vec<_>>();
            let rules = SubjectRules { allow: (seed % 3 > 0).then(|| list(3)), deny: list(seed % 4) };
            let settings = config::Permissions { publish: rules.clone(), subscribe: rules.clone(), responses: None };
            let (permissions, filter) = (Permissions::new(&settings), arbitrary::filter(rng));
            let deny_filter = permissions.deny_filter(filter.as_bytes(), None, false).unwrap_or_default();
            for subject in std::iter::repeat_with(|| arbitrary::subject(rng)).take(20) {
                let matches = |filter: &String| matches_naively(filter.as_bytes(), subject.as_bytes());
                let is_open = rules.allow.as_ref().is_none_or(|allow| allow.iter().any(matches))
                    && !rules.deny.iter().any(matches);
                assert_eq!(permissions.may_publish(subject.as_bytes(), walk), is_open, "seed {seed}");
                if matches(&filter) && permissions.may_subscribe(filter.as_bytes(), None, walk) {
                    assert_eq!(
                        deny_filter.admits(subject.as_bytes(), None),
                        is_open,
                        "seed {seed}: {filter} {subject}"
                    );
                }
            }
        }
    }

    #[test]
    fn a_rule_with_a_queue_opens_or_closes_only_the_groups_that_it_names() {
        let permissions = subscribing(&["a", "a v1.*", "b q", "c"], &["c bad"]);
        let may = |filter: &str, group: Option<&str>| {
            permissions.may_subscribe(filter.as_bytes(), group.map(str::as_bytes), &mut Walk::default())
        };
        assert!(may("a", None) && may("a", Some("v1.x")) && may("b", Some("q")) && may("c", Some("good")));
        assert!(!may("a", Some("v2.x")) && !may("b", None) && !may("c", Some("bad")) && !may("d", None));
    }

    #[test]
    fn a_streams_message_is_judged_by_its_destination_too() {
        let deny_filter = subscribing(&[], &["_INBOX.>", "secret"]).deny_filter(b">", None, true).unwrap();
        assert!(deny_filter.admits(b"orders", Some(b"push.here")));
        assert!(
            !deny_filter.admits(b"orders", Some(b"_INBOX.theirs"))
                && !deny_filter.admits(b"secret", Some(b"push.here"))
        );
    }
}
