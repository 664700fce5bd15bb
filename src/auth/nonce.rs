//! The nonces that clients sign to prove their nkeys. Nobody can foresee one, and no two connections get the same.

use aws_lc_rs::hmac;
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;

use crate::base::ids::ClientId;

/// As many as nats-server sends.
const NONCE_BYTES: usize = 11;

/// Derives each nonce from its connection's id, so that no connection has to keep one.
#[derive(Clone)]
pub struct NonceKey(hmac::Key);

impl NonceKey {
    /// The secret comes straight from the kernel, because AWS-LC's generator takes tens of milliseconds to seed.
    pub fn random() -> Self {
        let mut secret = [0; 32];
        getrandom::fill(&mut secret).expect("Linux has getrandom");
        // A simulation seeds this generator. It must, to replay, since a nonce changes the length of a compressed `INFO`.
        #[cfg(test)]
        fastrand::fill(&mut secret);
        Self(hmac::Key::new(hmac::HMAC_SHA256, &secret))
    }

    pub fn nonce(&self, client: ClientId) -> String {
        BASE64_URL_SAFE_NO_PAD.encode(&hmac::sign(&self.0, &client.0.to_le_bytes()).as_ref()[..NONCE_BYTES])
    }
}
