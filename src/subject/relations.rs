//! How one filter relates to a subject or to another filter. Filters must be valid, and nothing here allocates.

use super::{first_token, is_wildcard, tokens};

/// Whether a subscription to `filter` receives what is published to `subject`.
#[inline]
pub fn filter_matches(mut filter: &[u8], mut subject: &[u8]) -> bool {
    loop {
        let (wanted, token) = (first_token(filter), first_token(subject));
        if wanted == b">" {
            return super::has_no_empty_token(subject);
        } else if token.is_empty() || (wanted != b"*" && wanted != token) {
            return false;
        }
        match (filter.get(wanted.len() + 1..), subject.get(token.len() + 1..)) {
            (Some(filter_rest), Some(subject_rest)) => (filter, subject) = (filter_rest, subject_rest),
            (filter_rest, subject_rest) => return filter_rest.is_none() && subject_rest.is_none(),
        }
    }
}

/// Whether some subject matches both.
pub fn filters_overlap(a: &[u8], b: &[u8]) -> bool {
    let (mut a, mut b) = (tokens(a), tokens(b));
    loop {
        match (a.next(), b.next()) {
            (None, None) | (Some(b">"), Some(_)) | (Some(_), Some(b">")) => return true,
            (Some(a), Some(b)) if a == b || is_wildcard(a) || is_wildcard(b) => {}
            _ => return false,
        }
    }
}

/// Whether every subject that matches `narrow` also matches `wide`.
pub fn is_subset(narrow: &[u8], wide: &[u8]) -> bool {
    let (mut narrow, mut wide) = (tokens(narrow), tokens(wide));
    loop {
        match (narrow.next(), wide.next()) {
            (None, None) | (Some(_), Some(b">")) => return true,
            (Some(narrow), Some(wide)) if narrow == wide || (wide == b"*" && narrow != b">") => {}
            _ => return false,
        }
    }
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;
    use crate::subject::{arbitrary, matches_naively};

    #[test]
    fn matching_agrees_with_the_definition() {
        for seed in 0..20_000 {
            let rng = &mut Rng::with_seed(seed);
            let (filter, subject) = (arbitrary::filter(rng), arbitrary::subject(rng));
            let expected = matches_naively(filter.as_bytes(), subject.as_bytes());
            assert_eq!(filter_matches(filter.as_bytes(), subject.as_bytes()), expected, "{filter} {subject}");
        }
    }

    /// Enough of the subjects that match `filter` to show how it relates to `other`: each wildcard becomes either the
    /// token that `other` has in that place, or one that it has nowhere.
    fn witnesses(filter: &str, other: &str) -> Vec<String> {
        let (own, theirs): (Vec<_>, Vec<_>) = (filter.split('.').collect(), other.split('.').collect());
        let longest = if filter.ends_with('>') { 7 } else { own.len() };
        let token = |place: usize, imitates: bool| match own.get(place) {
            Some(token) if !is_wildcard(token.as_bytes()) => *token,
            _ => *theirs.get(place).filter(|_| imitates).unwrap_or(&"z"),
        };
        let subject = |len, imitates| (0..len).map(|place| token(place, imitates)).collect::<Vec<_>>().join(".");
        (own.len()..=longest).flat_map(|len| [subject(len, true), subject(len, false)]).collect()
    }

    #[test]
    fn overlap_and_subset_agree_with_the_subjects_that_match() {
        for seed in 0..10_000 {
            let rng = &mut Rng::with_seed(seed);
            let (a, b) = (arbitrary::filter(rng), arbitrary::filter(rng));
            let subjects = witnesses(&a, &b);
            assert!(subjects.iter().all(|subject| matches_naively(a.as_bytes(), subject.as_bytes())));
            let shared = subjects.iter().filter(|subject| matches_naively(b.as_bytes(), subject.as_bytes())).count();
            assert_eq!(filters_overlap(a.as_bytes(), b.as_bytes()), shared > 0, "{a} {b}");
            assert_eq!(is_subset(a.as_bytes(), b.as_bytes()), shared == subjects.len(), "{a} {b}");
        }
    }
}
