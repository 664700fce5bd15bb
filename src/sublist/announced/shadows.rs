//! What a subscription to an imported stream stands for in the exporter's account.
//!
//! As in nats-server, such a message crosses between servers in the exporter's account, and each server makes its own
//! copies. So the importer's interest must be told there, as a **shadow**.

use std::sync::Arc;

use super::{key_of, split_key};
use crate::base::ids::AccountId;
use crate::subject::{Transform, filters_overlap, tokens};

pub struct StreamImport {
    pub(super) exporter: AccountId,
    /// The filters in the exporter's account and in the importer's.
    subject: Box<[u8]>,
    local_subject: Box<[u8]>,
    /// For each `*` of the local subject, the place of the token that it stands for.
    places: Box<[usize]>,
}

impl StreamImport {
    pub fn new(exporter: AccountId, [subject, local_subject]: [&str; 2], rename: Option<&Transform>) -> Self {
        let stars = || tokens(subject.as_bytes()).enumerate().filter(|(_, it)| *it == b"*").map(|(at, _)| at).collect();
        let places = rename.map_or_else(stars, |rename| rename.places().collect());
        Self { exporter, subject: subject.as_bytes().into(), local_subject: local_subject.as_bytes().into(), places }
    }

    /// The key for just those of the exporter's subjects that reach `key` in the importer's account.
    pub(super) fn shadow_of(&self, key: &[u8]) -> Option<Arc<[u8]>> {
        let (filter, group) = split_key(key);
        if !filters_overlap(filter, &self.local_subject) {
            return None;
        }
        let (mut shadow, mut places) = (tokens(&self.subject).collect::<Vec<_>>(), self.places.iter());
        let wanted: Vec<_> = tokens(filter).collect();
        for (at, (own, &token)) in tokens(&self.local_subject).zip(&wanted).enumerate() {
            match own {
                _ if token == b">" => break,
                b"*" => places.next().and_then(|&place| shadow.get_mut(place)).into_iter().for_each(|it| *it = token),
                b">" => _ = shadow.splice(shadow.len() - 1.., wanted[at..].iter().copied()),
                _ => {}
            }
        }
        Some(key_of(&shadow.join(&b'.'), group))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shadow(subject: &str, destination: &str, key: &str) -> Option<String> {
        let rename = Transform::strict(subject, destination).unwrap();
        let import = StreamImport::new(AccountId(1), [subject, &rename.destination_filter()], Some(&rename));
        import.shadow_of(key.as_bytes()).map(|key| String::from_utf8(key.to_vec()).unwrap())
    }

    #[test]
    fn a_shadow_is_as_narrow_as_the_subscription() {
        for (subject, destination, key, expected) in [
            ("orders.>", "shop.orders.>", "shop.orders.eu.* workers", Some("orders.eu.* workers")),
            ("orders.>", "shop.orders.>", ">", Some("orders.>")),
            ("orders.>", "shop.orders.>", "other.>", None),
            ("a.*.*.*", "b.$2.$3.$1", "b.two.*.one", Some("a.one.two.*")),
            ("a.*.*", "b.$2.$1", "*.two.>", Some("a.*.two")),
        ] {
            assert_eq!(shadow(subject, destination, key).as_deref(), expected, "{key}");
        }
    }
}
