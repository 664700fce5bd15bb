//! Which of an account's streams have claimed which subjects. A question costs what could overlap its filter, not the
//! number of streams.

use smallvec::SmallVec;

use crate::jetstream::address::StreamSlot;
use crate::subject::Trie;

/// A stream that is being updated claims a subject once for each of its configs that has it.
#[derive(Default)]
pub struct SubjectClaims(Trie<SmallVec<[StreamSlot; 2]>>);

impl SubjectClaims {
    pub fn claim(&mut self, slot: StreamSlot, subjects: &[String]) {
        for subject in subjects {
            self.0.get_or_insert_with(subject.as_bytes(), SmallVec::new).push(slot);
        }
    }

    pub fn release(&mut self, slot: StreamSlot, subjects: &[String]) {
        for subject in subjects {
            self.0.update(subject.as_bytes(), |owners| {
                owners.swap_remove(owners.iter().position(|&owner| owner == slot).expect("it was claimed"));
                !owners.is_empty()
            });
        }
    }

    /// Whether any stream but `own` captures a subject that `filter` matches.
    pub fn is_taken(&self, filter: &str, own: Option<StreamSlot>) -> bool {
        self.0.any_overlap(filter.as_bytes(), |owners| owners.iter().any(|&owner| Some(owner) != own))
    }

    /// The streams that capture a subject that `filter` matches, each once.
    pub fn owners(&self, filter: &str) -> Vec<StreamSlot> {
        let mut all = Vec::new();
        self.0.any_overlap(filter.as_bytes(), |owners| {
            all.extend_from_slice(owners);
            false
        });
        all.sort_unstable();
        all.dedup();
        all
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_subject_stays_claimed_until_every_config_that_has_it_is_released() {
        let (mut claims, one, two) = (SubjectClaims::default(), StreamSlot(1), StreamSlot(2));
        let [old, new, other] = [&["a.*", "b"][..], &["a.*"], &["c.>"]]
            .map(|all| -> Vec<String> { all.iter().map(|&subject| subject.into()).collect() });
        claims.claim(one, &old);
        claims.claim(one, &new);
        claims.claim(two, &other);
        assert_eq!([claims.owners("*.x"), claims.owners("b")], [vec![one, two], vec![one]]);
        assert!(claims.is_taken("a.x", Some(two)) && !claims.is_taken("a.x", Some(one)));
        claims.release(one, &old);
        assert!(claims.is_taken("a.x", None) && !claims.is_taken("b", None));
        claims.release(one, &new);
        assert_eq!(claims.owners(">"), [two]);
    }
}
