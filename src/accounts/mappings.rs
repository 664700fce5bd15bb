//! One account's subject mappings. A literal source wins over one with wildcards, and then the first that was listed.

use crate::config::Mapping;
use crate::subject::{Transform, Trie, Walk, is_valid_literal};

/// What follows `$JS.<domain>.API.`, and what takes the place of both.
const DOMAIN_MAPPINGS: [(&str, &str); 9] = [
    ("INFO", "$JS.API."),
    ("STREAM.>", "$JS.API."),
    ("CONSUMER.>", "$JS.API."),
    ("DIRECT.>", "$JS.API."),
    ("META.>", "$JS.API."),
    ("SERVER.>", "$JS.API."),
    ("ACCOUNT.>", "$JS.API."),
    ("$KV.>", ""),
    ("$OBJ.>", ""),
];

/// How a subject changes on its way.
#[derive(Clone)]
pub enum Rename {
    Same,
    Prefix { old_len: usize, new: Box<[u8]> },
    Transform(Transform),
}

impl Rename {
    pub fn apply(&self, subject: &[u8], rng: &mut fastrand::Rng, out: &mut Vec<u8>) {
        match self {
            Self::Same => out.extend_from_slice(subject),
            Self::Prefix { old_len, new } => {
                [new, &subject[*old_len..]].iter().for_each(|it| out.extend_from_slice(it))
            }
            Self::Transform(transform) => transform.apply(subject, rng, out),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Mapped {
    No,
    Renamed,
    /// The message fell in the share of messages that the mapping loses on purpose.
    Dropped,
}

#[derive(Default)]
pub struct Mappings {
    by_source: Trie<Choice>,
    count: usize,
    reaches_plain_subjects: bool,
}

struct Choice {
    /// The lowest wins.
    rank: (bool, usize),
    /// Each destination, with the percentage of messages that it takes.
    renames: Vec<(Rename, u8)>,
    loses_the_rest: bool,
}

impl Mappings {
    pub fn new(configured: &[Mapping], domain: Option<&str>) -> Self {
        let mut mappings = Self::default();
        for Mapping { source, destinations } in configured {
            let renames = destinations.iter().map(|to| (Rename::Transform(to.transform.clone()), to.weight_percent));
            mappings.add(source, renames.collect(), destinations.iter().any(|to| to.subject == *source));
        }
        if let Some(prefix) = domain.map(|domain| format!("$JS.{domain}.API.")) {
            for (rest, new) in DOMAIN_MAPPINGS {
                let rename = Rename::Prefix { old_len: prefix.len(), new: new.as_bytes().into() };
                mappings.add(&format!("{prefix}{rest}"), vec![(rename, 100)], false);
            }
        }
        mappings
    }

    /// Sends requests that name no JetStream domain to this one.
    pub fn add_default_domain(&mut self, domain: &str) {
        for (rest, old) in DOMAIN_MAPPINGS {
            let rename = Rename::Prefix { old_len: old.len(), new: format!("$JS.{domain}.API.").as_bytes().into() };
            self.add(&format!("{old}{rest}"), vec![(rename, 100)], false);
        }
    }

    fn add(&mut self, source: &str, renames: Vec<(Rename, u8)>, loses_the_rest: bool) {
        let rank = (!is_valid_literal(source.as_bytes()), self.count);
        self.by_source.get_or_insert_with(source.as_bytes(), || Choice { rank, renames, loses_the_rest });
        self.count += 1;
        self.reaches_plain_subjects |= !source.starts_with('$');
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    /// Whether any applies to a subject that does not start with `$`. A JetStream domain's do not.
    pub fn reach_plain_subjects(&self) -> bool {
        self.reaches_plain_subjects
    }

    pub fn for_each_source(&self, mut found: impl FnMut(&[u8])) {
        self.by_source.for_each(|source, _| found(source));
    }

    pub fn cover(&self, subject: &[u8], walk: &mut Walk) -> bool {
        self.find(subject, walk).is_some()
    }

    /// Appends the new subject to `out`, if there is one.
    pub fn apply(&self, subject: &[u8], walk: &mut Walk, rng: &mut fastrand::Rng, out: &mut Vec<u8>) -> Mapped {
        let Some(choice) = self.find(subject, walk) else { return Mapped::No };
        let mut lot = rng.u8(..100);
        for (rename, percent) in &choice.renames {
            let Some(left) = lot.checked_sub(*percent) else {
                rename.apply(subject, rng, out);
                return Mapped::Renamed;
            };
            lot = left;
        }
        if choice.loses_the_rest { Mapped::Dropped } else { Mapped::No }
    }

    #[inline]
    fn find(&self, subject: &[u8], walk: &mut Walk) -> Option<&Choice> {
        let mut best: Option<&Choice> = None;
        if self.count > 0 {
            self.by_source.for_each_match(subject, walk, |choice| {
                best = best.filter(|best| best.rank < choice.rank).or(Some(choice));
            });
        }
        best
    }
}
