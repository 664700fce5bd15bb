//! Accepts a client whose server name is no DNS name, such as `host:4222`, as if it had named no server.
//!
//! rustls refuses such a ClientHello and has no setting for it. So the name's extension is masked: its type is changed
//! to one that rustls ignores. The transcript must still cover what the client sent, so the hash function that rustls
//! uses restores the type. A hello that arrives with the masked type is refused, so no change on the wire goes
//! unnoticed.

use std::borrow::Cow;

use rustls::crypto::hash::{Context, Hash, HashAlgorithm, Output};
use rustls::pki_types::ServerName;
use rustls::{CipherSuiteCommon, ProtocolVersion, SupportedCipherSuite, Tls12CipherSuite, Tls13CipherSuite};

use super::records::{HANDSHAKE, HEADER_BYTES, PLAIN_BYTES_MAX};

const CLIENT_HELLO: u8 = 1;
const SERVER_NAME: [u8; 2] = [0, 0];
/// An extension type from the range for private use.
const MASKED_SERVER_NAME: [u8; 2] = [0xff, 0x5c];
const HOST_NAME: u8 = 0;
const MESSAGE_HEADER_BYTES: usize = 4;
const VERSION_AND_RANDOM_BYTES: usize = 34;

/// Filters a client's records on their way to rustls during a handshake. It buffers at most one hello, of under 64 KiB,
/// and a record.
#[derive(Default)]
pub struct HelloFilter {
    /// The part of the hello that has arrived so far.
    hello: Vec<u8>,
}

impl HelloFilter {
    /// Takes one whole record, and appends what rustls should read to `output`. `version` is the one agreed so far.
    pub fn pass(
        &mut self,
        record: &[u8],
        version: Option<ProtocolVersion>,
        output: &mut Vec<u8>,
    ) -> Result<(), &'static str> {
        let (header, body) = record.split_at(HEADER_BYTES);
        // In TLS 1.3 a client may be asked for a second hello, and its other messages are encrypted.
        if header[0] != HANDSHAKE || version == Some(ProtocolVersion::TLSv1_2) || body.is_empty() {
            output.extend_from_slice(record);
            return Ok(());
        }
        self.hello.extend_from_slice(body);
        if is_incomplete(&self.hello) {
            return Ok(());
        }
        let mut hello = std::mem::take(&mut self.hello);
        mask(&mut hello)?;
        for fragment in hello.chunks(PLAIN_BYTES_MAX) {
            output.extend_from_slice(&header[..3]);
            output.extend_from_slice(&(fragment.len() as u16).to_be_bytes());
            output.extend_from_slice(fragment);
        }
        Ok(())
    }
}

/// Whether more of a hello is expected. Any other message, or a hello of 64 KiB or more, is passed on for rustls to
/// refuse.
fn is_incomplete(hello: &[u8]) -> bool {
    match *hello {
        [CLIENT_HELLO, 0, high, low, ref body @ ..] => body.len() < usize::from(u16::from_be_bytes([high, low])),
        [CLIENT_HELLO, ..] => hello.len() < MESSAGE_HEADER_BYTES,
        _ => false,
    }
}

fn mask(hello: &mut [u8]) -> Result<(), &'static str> {
    if find_extension(hello, MASKED_SERVER_NAME).is_some() {
        return Err("the hello has an extension of a reserved type");
    }
    if let Some((at, content)) = find_extension(hello, SERVER_NAME)
        && host_name(content).is_some_and(|name| ServerName::try_from(name).is_err())
    {
        hello[at..][..2].copy_from_slice(&MASKED_SERVER_NAME);
    }
    Ok(())
}

/// Restores handshake messages from the form that rustls saw to the form that the client sent.
pub fn unmask(messages: &[u8]) -> Cow<'_, [u8]> {
    let mut sent = Cow::Borrowed(messages);
    if let Some((at, _)) = find_extension(messages, MASKED_SERVER_NAME) {
        sent.to_mut()[at..][..2].copy_from_slice(&SERVER_NAME);
    }
    sent
}

/// Returns an extension's offset and content, if the first of `messages` is a hello that has it.
fn find_extension(messages: &[u8], wanted: [u8; 2]) -> Option<(usize, &[u8])> {
    let mut fields = take_vector(&mut messages.strip_prefix(&[CLIENT_HELLO])?, 3)?.get(VERSION_AND_RANDOM_BYTES..)?;
    // Skip the session id, the cipher suites and the compression methods.
    for len_bytes in [1, 2, 1] {
        take_vector(&mut fields, len_bytes)?;
    }
    let mut extensions = take_vector(&mut fields, 2)?;
    loop {
        let at = extensions.as_ptr().addr() - messages.as_ptr().addr();
        let kind = extensions.split_off(..2)?;
        let content = take_vector(&mut extensions, 2)?;
        if kind == wanted {
            return Some((at, content));
        }
    }
}

fn host_name(mut extension: &[u8]) -> Option<&[u8]> {
    take_vector(&mut take_vector(&mut extension, 2)?.strip_prefix(&[HOST_NAME])?, 2)
}

/// Takes a length of `len_bytes` bytes, and as many bytes as it says.
fn take_vector<'a>(bytes: &mut &'a [u8], len_bytes: usize) -> Option<&'a [u8]> {
    let len = bytes.split_off(..len_bytes)?.iter().fold(0, |len, &byte| len << 8 | usize::from(byte));
    bytes.split_off(..len)
}

/// Wraps a suite for connections behind a [`HelloFilter`]. It leaks the result, since rustls wants static suites, so
/// call it once per suite.
pub fn with_unmasking(suite: SupportedCipherSuite) -> SupportedCipherSuite {
    let wrap = |common: &CipherSuiteCommon| CipherSuiteCommon {
        hash_provider: Box::leak(Box::new(UnmaskingHash(common.hash_provider))),
        ..*common
    };
    match suite {
        SupportedCipherSuite::Tls12(suite) => {
            SupportedCipherSuite::Tls12(Box::leak(Box::new(Tls12CipherSuite { common: wrap(&suite.common), ..*suite })))
        }
        SupportedCipherSuite::Tls13(suite) => {
            SupportedCipherSuite::Tls13(Box::leak(Box::new(Tls13CipherSuite { common: wrap(&suite.common), ..*suite })))
        }
    }
}

struct UnmaskingHash(&'static dyn Hash);

impl Hash for UnmaskingHash {
    fn start(&self) -> Box<dyn Context> {
        Box::new(UnmaskingContext(self.0.start()))
    }

    fn hash(&self, data: &[u8]) -> Output {
        self.0.hash(data)
    }

    fn output_len(&self) -> usize {
        self.0.output_len()
    }

    fn algorithm(&self) -> HashAlgorithm {
        self.0.algorithm()
    }
}

struct UnmaskingContext(Box<dyn Context>);

impl Context for UnmaskingContext {
    fn fork_finish(&self) -> Output {
        self.0.fork_finish()
    }

    fn fork(&self) -> Box<dyn Context> {
        Box::new(Self(self.0.fork()))
    }

    fn finish(self: Box<Self>) -> Output {
        self.0.finish()
    }

    /// rustls passes a hello whole and by itself. If it ever did not, the handshake would fail at `Finished`.
    fn update(&mut self, data: &[u8]) {
        self.0.update(&unmask(data));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn vector(len_bytes: usize, content: &[u8]) -> Vec<u8> {
        [&(content.len() as u32).to_be_bytes()[4 - len_bytes..], content].concat()
    }

    fn hello(kind: [u8; 2], name: &str) -> Vec<u8> {
        let names = vector(2, &[&[HOST_NAME][..], &vector(2, name.as_bytes())].concat());
        let extensions = [&[0, 23, 0, 0][..], &kind, &vector(2, &names)].concat();
        let fields = [&[3; VERSION_AND_RANDOM_BYTES][..], &[0], &[0, 2, 0x13, 1], &[1, 0], &vector(2, &extensions)];
        [vec![CLIENT_HELLO], vector(3, &fields.concat())].concat()
    }

    fn filtered(hello: &[u8], fragment_len: usize) -> Result<Vec<u8>, &'static str> {
        let (mut filter, mut output) = (HelloFilter::default(), Vec::new());
        for fragment in hello.chunks(fragment_len) {
            filter.pass(&[&[HANDSHAKE, 3, 1][..], &vector(2, fragment)].concat(), None, &mut output)?;
        }
        Ok(output.split_off(HEADER_BYTES.min(output.len())))
    }

    #[test]
    fn only_an_odd_name_is_masked_however_the_hello_is_cut_and_the_hash_sees_what_was_sent() {
        for (name, kind) in [("a.example", SERVER_NAME), ("10.0.0.1", SERVER_NAME), ("a:4222", MASKED_SERVER_NAME)] {
            let sent = hello(SERVER_NAME, name);
            for fragment_len in 1..=sent.len() {
                let seen = filtered(&sent, fragment_len).unwrap();
                assert_eq!(seen, hello(kind, name));
                assert_eq!(unmask(&seen), sent);
            }
        }
    }

    #[test]
    fn no_damage_makes_the_hash_see_other_bytes_than_were_sent() {
        assert!(filtered(&hello(MASKED_SERVER_NAME, "a.example"), 100).is_err());
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let mut sent = hello(SERVER_NAME, "a:4222");
            let at = rng.usize(..sent.len());
            sent[at] = rng.u8(..);
            let seen = filtered(&sent, sent.len()).unwrap();
            assert!(seen.is_empty() || unmask(&seen) == sent, "{sent:?}");
        }
    }
}
