//! Chooses the account that gets the streams, where the user names none.

use std::collections::BTreeSet;

use crate::config::GLOBAL_ACCOUNT;

#[derive(Debug, PartialEq, Eq)]
pub struct Destination {
    pub account: String,
    /// Why it is not simply the source's.
    pub note: Option<String>,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("it has copies from this source in the accounts {0:?}; choose one with --account")]
pub struct SeveralAccounts(BTreeSet<String>);

impl Destination {
    /// It is the account's namesake at the source, unless earlier runs filled another. A second set of copies would
    /// leave the first to go stale, and that is the one which the broker serves.
    pub fn choose(at_source: Option<&str>, with_copies: BTreeSet<String>) -> Result<Self, SeveralAccounts> {
        let (account, note) = match (at_source, with_copies.first()) {
            (Some(account), _) if with_copies.is_empty() || with_copies.contains(account) => (account, None),
            _ if with_copies.len() > 1 => return Err(SeveralAccounts(with_copies)),
            (_, Some(account)) => (account.as_str(), Some("an earlier run filled this account")),
            (_, None) => (GLOBAL_ACCOUNT, Some("the source does not say which account it is")),
        };
        let caveat = if account == GLOBAL_ACCOUNT { ", and a broker that has accounts does not serve $G" } else { "" };
        let note = note.map(|cause| format!("{cause}{caveat}; --account names another"));
        Ok(Self { account: account.into(), note })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn earlier_copies_outweigh_the_sources_name_unless_some_have_that_name() {
        let choose = |at_source, with_copies: &[&str]| {
            let chosen = Destination::choose(at_source, with_copies.iter().map(|&it| it.into()).collect());
            chosen.ok().map(|it| (it.account, it.note.is_some()))
        };
        assert_eq!(choose(Some("A"), &[]), Some(("A".into(), false)));
        assert_eq!(choose(Some("A"), &["$G", "A"]), Some(("A".into(), false)));
        assert_eq!(choose(Some("A"), &["$G"]), Some(("$G".into(), true)));
        assert_eq!(choose(None, &["B"]), Some(("B".into(), true)));
        assert_eq!(choose(None, &[]), Some(("$G".into(), true)));
        assert_eq!(choose(Some("A"), &["$G", "B"]), None);
    }
}
