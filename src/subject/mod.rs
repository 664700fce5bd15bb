//! Subjects, the filters that match them, and the trie that finds those filters.
//!
//! Both are bytes, split into tokens at dots. In a filter, the token `*` stands for any one token and a final `>` for
//! one or more. In a published subject they are ordinary tokens. A subject with an empty token matches nothing.

mod deny_filter;
mod literals;
mod relations;
mod transform;
mod trie;

pub use deny_filter::DenyFilter;
pub use relations::{filter_matches, filters_overlap, is_subset};
pub use transform::{Transform, TransformError};
pub use trie::{Trie, Walk};

/// The tokens of a subject or filter, empty ones included.
pub fn tokens(subject: &[u8]) -> impl Iterator<Item = &[u8]> {
    subject.split(|&byte| byte == b'.')
}

/// Everything before the first dot.
#[inline(always)]
pub fn first_token(subject: &[u8]) -> &[u8] {
    // Tokens are too short for a vector search to repay its set-up, so this looks at a word at a time.
    let mut len = 0;
    while let Some(eight) = subject[len..].first_chunk() {
        let dots = places_of(b'.', eight);
        if dots != 0 {
            return &subject[..len + dots.trailing_zeros() as usize / 8];
        }
        len += 8;
    }
    &subject[..len + subject[len..].iter().take_while(|&&byte| byte != b'.').count()]
}

pub fn is_wildcard(token: &[u8]) -> bool {
    matches!(token, b"*" | b">")
}

/// Whether a client may subscribe to this.
pub fn is_valid_filter(filter: &[u8]) -> bool {
    has_no_empty_token(filter) && !filter.starts_with(b">.") && !filter.windows(3).any(|run| run == b".>.")
}

/// Whether a pedantic client may publish to this without a complaint.
#[inline]
pub fn is_valid_literal(subject: &[u8]) -> bool {
    is_plainly_literal(subject) || tokens(subject).all(|token| !token.is_empty() && !is_wildcard(token))
}

/// A quick test that most literals of eight bytes or more pass, and nothing else does.
#[inline]
fn is_plainly_literal(subject: &[u8]) -> bool {
    let doubts = |eight: &[u8; 8]| {
        let dots = places_of(b'.', eight);
        dots & dots << 8 | places_of(b'*', eight) | places_of(b'>', eight)
    };
    is_beyond_doubt(subject, doubts)
}

/// Whether a subject has eight bytes or more, no dot at either end, and no word with any `doubts`.
#[inline(always)]
fn is_beyond_doubt(subject: &[u8], doubts: impl Fn(&[u8; 8]) -> u64) -> bool {
    let Some(last) = subject.last_chunk() else { return false };
    // Words overlap by a byte, so that two dots in a row are always in one.
    let (mut all_doubts, mut rest) = (doubts(last), subject);
    while let Some(eight) = rest.first_chunk() {
        all_doubts |= doubts(eight);
        rest = &rest[7..];
    }
    all_doubts == 0 && subject[0] != b'.' && last[7] != b'.'
}

/// Sets the top bit of each byte that equals `byte`. It may also set that of a byte after the first such.
#[inline(always)]
fn places_of(byte: u8, eight: &[u8; 8]) -> u64 {
    const ONES: u64 = u64::from_ne_bytes([1; 8]);
    let differences = u64::from_le_bytes(*eight) ^ (ONES * u64::from(byte));
    differences.wrapping_sub(ONES) & !differences & (ONES * 0x80)
}

fn has_no_empty_token(subject: &[u8]) -> bool {
    if is_beyond_doubt(subject, |eight| places_of(b'.', eight) & places_of(b'.', eight) << 8) {
        return true;
    }
    let mut previous = b'.';
    let mut doubled = false;
    for &byte in subject {
        doubled |= byte == b'.' && previous == b'.';
        previous = byte;
    }
    !doubled && previous != b'.'
}

/// The definition of matching, which tests hold the trie and the caches to.
#[cfg(test)]
pub fn matches_naively(filter: &[u8], subject: &[u8]) -> bool {
    let (filter, subject): (Vec<_>, Vec<_>) = (tokens(filter).collect(), tokens(subject).collect());
    let fits =
        if filter.last().unwrap() == b">" { subject.len() >= filter.len() } else { subject.len() == filter.len() };
    fits && subject.iter().all(|token| !token.is_empty())
        && filter.iter().zip(&subject).all(|(wanted, token)| is_wildcard(wanted) || wanted == token)
}

/// Subjects and filters from an alphabet so small that they often meet.
#[cfg(test)]
pub mod arbitrary {
    use fastrand::Rng;

    fn join(rng: &mut Rng, alphabet: &[&str]) -> String {
        (0..rng.usize(1..=4)).map(|_| alphabet[rng.usize(..alphabet.len())]).collect::<Vec<_>>().join(".")
    }

    pub fn filter(rng: &mut Rng) -> String {
        let stem = join(rng, &["a", "a", "b", "ab", "a*", "*", "*"]);
        match rng.u8(..40) {
            0 => ">".into(),
            1..8 => stem + ".>",
            _ => stem,
        }
    }

    pub fn subject(rng: &mut Rng) -> String {
        if rng.u8(..8) == 0 { join(rng, &["a", "b", "", "*", ">"]) } else { join(rng, &["a", "a", "b", "ab", "a*"]) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_filter_has_no_empty_token_and_an_arrow_only_at_its_end() {
        for good in ["a", "*", ">", "a.*.>", "a>.b", "a.>b.c", "*.*"] {
            assert!(is_valid_filter(good.as_bytes()), "{good}");
        }
        for bad in ["", ".", "a.", ".a", "a..b", ">.a", "a.>.b", ">.>"] {
            assert!(!is_valid_filter(bad.as_bytes()), "{bad}");
        }
    }

    #[test]
    fn the_first_token_ends_at_the_first_dot_wherever_that_is() {
        for len in 0..20 {
            let token = "/-".repeat(10)[..len].to_string();
            for rest in ["", ".", "./.aaaaaaaaa"] {
                assert_eq!(first_token(format!("{token}{rest}").as_bytes()), token.as_bytes());
            }
        }
    }

    #[test]
    fn a_flaw_anywhere_in_a_long_subject_is_found() {
        for (before, after) in (0..20).flat_map(|before| (0..20).map(move |after| (before, after))) {
            let with = |middle: &str| {
                is_valid_literal(format!("{}{middle}{}", "a".repeat(before), "b".repeat(after)).as_bytes())
            };
            assert!(!with("..") && !with(".*.") && !with(".>.") && with("x*./x"), "{before}, {after}");
            assert_eq!(with("."), before > 0 && after > 0);
        }
    }

    #[test]
    fn a_literal_has_no_wildcard_token() {
        assert!(is_valid_literal(b"a*.>b"));
        for bad in ["a.*", ">", "a..b", ""] {
            assert!(!is_valid_literal(bad.as_bytes()), "{bad}");
        }
    }
}
