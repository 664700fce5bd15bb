//! One connection's try at logging in: what it has shown, the checks that are too slow for a shard, and the verdict.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use base64::Engine;
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD};

use super::password::Password;
use super::user::User;
use crate::config::Secret;
use crate::protocol::Credentials;

pub(super) const REJECTED: Verdict = Verdict::Reject(Rejection::Credentials);

/// What one connection has shown, and what checks have found out about it. It is kept for reloads to judge again.
#[derive(Default)]
pub struct Attempt {
    pub credentials: Credentials,
    /// The user that its certificate names, on a listener that maps certificates.
    pub certificate_user: Option<String>,
    /// The client has stopped sending, and has probably given up.
    pub has_left: Arc<AtomicBool>,
    password_finding: Option<(Arc<Password>, bool)>,
    signature_finding: Option<bool>,
    /// The trusted key that made the proxy's signature, if any did.
    proxy_finding: Option<Option<String>>,
}

pub enum Verdict {
    /// `None` is a connection in `$G` that has no user.
    Admit(Option<Arc<User>>),
    Reject(Rejection),
    Wait(Check),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Rejection {
    Credentials,
    ProxyNotTrusted,
    ProxyRequired,
}

pub enum Check {
    Password { expected: Arc<Password>, given: Secret },
    Signature { key: String, signature: String },
    Proxy { keys: Vec<String>, signature: String },
}

impl Check {
    /// Does the slow part, and returns what notes the result.
    pub fn run(self, nonce: &str) -> Box<dyn FnOnce(&mut Attempt) + Send> {
        match self {
            Self::Password { expected, given } => {
                let is_right = expected.matches(&given);
                Box::new(move |attempt| attempt.password_finding = Some((expected, is_right)))
            }
            Self::Signature { key, signature } => {
                let is_right = has_signed(&key, &signature, nonce);
                Box::new(move |attempt| attempt.signature_finding = Some(is_right))
            }
            Self::Proxy { keys, signature } => {
                let signer = keys.into_iter().find(|key| has_signed(key, &signature, nonce));
                Box::new(|attempt| attempt.proxy_finding = Some(signer))
            }
        }
    }
}

fn has_signed(key: &str, signature: &str, nonce: &str) -> bool {
    let signature = BASE64_URL_SAFE_NO_PAD.decode(signature).or_else(|_| BASE64_STANDARD.decode(signature));
    let key = nkeys::KeyPair::from_public_key(key);
    key.ok().zip(signature.ok()).is_some_and(|(key, signature)| key.verify(nonce.as_bytes(), &signature).is_ok())
}

impl Attempt {
    /// The trusted proxy that it came through.
    pub fn proxy(&self) -> Option<&str> {
        self.proxy_finding.as_ref()?.as_deref()
    }

    pub fn new(credentials: Credentials) -> Self {
        Self { credentials, ..Self::default() }
    }

    /// Whether it came through one of the proxies that have these `keys`.
    pub(super) fn is_proxied(&self, keys: &[String]) -> Result<bool, Verdict> {
        let signature = &self.credentials.proxy_signature;
        match &self.proxy_finding {
            None if signature.is_empty() || keys.is_empty() => Ok(false),
            None => Err(Verdict::Wait(Check::Proxy { keys: keys.into(), signature: signature.clone() })),
            Some(Some(key)) if keys.contains(key) => Ok(true),
            Some(_) => Err(Verdict::Reject(Rejection::ProxyNotTrusted)),
        }
    }

    pub(super) fn prove_nkey(&self) -> Result<(), Verdict> {
        let Credentials { nkey, signature, .. } = &self.credentials;
        match self.signature_finding {
            Some(is_right) => require(is_right),
            None => Err(Verdict::Wait(Check::Signature { key: nkey.clone(), signature: signature.clone() })),
        }
    }

    pub(super) fn prove(&self, expected: &Arc<Password>, given: &str) -> Result<(), Verdict> {
        let given = Secret(given.into());
        let found = self.password_finding.as_ref().filter(|(checked, _)| Arc::ptr_eq(checked, expected));
        match found.map(|&(_, is_right)| is_right).or_else(|| expected.matches_quickly(&given)) {
            Some(is_right) => require(is_right),
            None => Err(Verdict::Wait(Check::Password { expected: Arc::clone(expected), given })),
        }
    }
}

pub(super) fn require(condition: bool) -> Result<(), Verdict> {
    if condition { Ok(()) } else { Err(REJECTED) }
}
