//! A configured password or token. Comparing one takes a time that says nothing of its bytes or its length.

use std::sync::{Mutex, OnceLock};

use aws_lc_rs::digest::{Digest, SHA256, digest};
use subtle::ConstantTimeEq;

use crate::config::Secret;

pub struct Password {
    /// The bcrypt hash, if that is what was configured.
    hash: Option<Secret>,
    /// Known from the start for a plain password, and from the first login for a hashed one. So clients that all
    /// reconnect at once cost one bcrypt between them.
    right: OnceLock<Digest>,
    /// The same for the clients whose password a reload has just changed. Shards never look at it.
    last_wrong: Mutex<Option<Digest>>,
}

impl Password {
    pub fn new(secret: &Secret) -> Self {
        let hash = is_bcrypt(&secret.0).then(|| secret.clone());
        let right = if hash.is_some() { OnceLock::new() } else { fingerprint(secret).into() };
        Self { hash, right, last_wrong: Mutex::default() }
    }

    pub fn is_hash(&self, secret: &Secret) -> bool {
        self.hash.as_ref() == Some(secret)
    }

    pub fn is_empty(&self) -> bool {
        self.hash.is_none() && self.matches_quickly(&Secret::default()) == Some(true)
    }

    /// `None` if only bcrypt can tell. A wrong guess at a hashed password always costs the guesser that.
    pub fn matches_quickly(&self, given: &Secret) -> Option<bool> {
        let is_right = is_same(self.right.get(), &fingerprint(given));
        (is_right || self.hash.is_none()).then_some(is_right)
    }

    /// May take as long as bcrypt does.
    pub fn matches(&self, given: &Secret) -> bool {
        let (Some(hash), None) = (&self.hash, self.matches_quickly(given)) else {
            return self.matches_quickly(given) == Some(true);
        };
        let (print, last_wrong) = (fingerprint(given), || self.last_wrong.lock().expect("a panic aborts"));
        if is_same(last_wrong().as_ref(), &print) {
            return false;
        }
        let is_right = bcrypt::verify(&given.0, &hash.0).unwrap_or(false);
        if is_right {
            _ = self.right.set(print);
        } else {
            *last_wrong() = Some(print);
        }
        is_right
    }
}

fn fingerprint(secret: &Secret) -> Digest {
    digest(&SHA256, secret.0.as_bytes())
}

fn is_same(known: Option<&Digest>, given: &Digest) -> bool {
    known.is_some_and(|known| known.as_ref().ct_eq(given.as_ref()).into())
}

fn is_bcrypt(text: &str) -> bool {
    matches!(text.as_bytes(), [b'$', b'2', b'a' | b'b' | b'x' | b'y', b'$', b'0'..=b'9', b'0'..=b'9', b'$', ..])
}

#[cfg(test)]
mod tests {
    use super::*;

    fn secret(text: &str) -> Secret {
        Secret(text.into())
    }

    #[test]
    fn a_plain_password_never_needs_the_slow_way() {
        let password = Password::new(&secret("$2a$ but plain"));
        assert_eq!(password.matches_quickly(&secret("$2a$ but plain")), Some(true));
        assert_eq!(password.matches_quickly(&secret("$2a$")), Some(false));
    }

    #[test]
    fn only_the_right_password_becomes_quick_and_the_hash_is_not_it() {
        let hash = secret(&bcrypt::hash("right", 4).unwrap());
        let password = Password::new(&hash);
        assert_eq!(password.matches_quickly(&secret("right")), None);
        assert!(!password.matches(&hash) && !password.matches(&secret("")) && !password.is_empty());
        assert!(password.matches(&secret("right")));
        assert_eq!(password.matches_quickly(&secret("right")), Some(true));
        assert_eq!(password.matches_quickly(&secret("")), None);
    }
}
