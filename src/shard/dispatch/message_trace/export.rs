//! Names a subscription behind a stream import as nats-server does: by the exporter's subjects that it hears.

use super::text;
use crate::accounts::Import;
use crate::subject::tokens;

/// No subject has a blank, so a token that starts with one can stand for a wildcard.
const MARK: &str = " ";

/// A message's passage through a stream import.
pub struct Export {
    pub account: String,
    /// The message's subject in the importing account.
    pub to: String,
    filter: Vec<String>,
    /// The import's filter in the importing account. Each wildcard is a mark and its place in `filter`.
    filter_there: Vec<String>,
}

impl Export {
    pub fn new(import: &Import, account: String, to: &[u8], rng: &mut fastrand::Rng) -> Self {
        let filter: Vec<_> = tokens(import.filter.as_bytes()).map(text).collect();
        let mark = |(place, token): (usize, &String)| match &token[..] {
            "*" | ">" => format!("{MARK}{place}"),
            _ => token.clone(),
        };
        let (marked, mut there) = (filter.iter().enumerate().map(mark).collect::<Vec<_>>().join("."), Vec::new());
        import.rename.apply(marked.as_bytes(), rng, &mut there);
        Self { account, to: text(to), filter, filter_there: tokens(&there).map(text).collect() }
    }

    /// `subscription` is a filter in the importing account, and matches `to`.
    pub fn narrowed_to(&self, subscription: &str) -> String {
        let (mut filter, wanted) = (self.filter.clone(), subscription.split('.').collect::<Vec<_>>());
        for (index, there) in self.filter_there.iter().enumerate().take(wanted.len()) {
            let Some(token) = there.strip_prefix(MARK).and_then(|place| filter.get_mut(place.parse::<usize>().ok()?))
            else {
                continue;
            };
            if token == ">" {
                *token = wanted[index..].join(".");
            } else if wanted[index] != ">" {
                *token = wanted[index].into();
            }
        }
        filter.join(".")
    }
}
