//! Tests the handshake and the record layer against rustls's own client, in memory.

use std::io::{Read, Write};

use fastrand::Rng;
use rustls::{AlertDescription, ClientConfig, ClientConnection, RootCertStore};

use super::*;
use crate::transport::pool::BufferPool;

fn sent_by(client: &mut ClientConnection) -> Vec<u8> {
    let mut wire = Vec::new();
    while client.wants_write() {
        client.write_tls(&mut wire).unwrap();
    }
    wire
}

fn received_by(client: &mut ClientConnection, mut wire: &[u8]) -> Vec<u8> {
    let mut plain = Vec::new();
    while !wire.is_empty() {
        client.read_tls(&mut wire).unwrap();
        client.process_new_packets().unwrap();
        _ = client.reader().read_to_end(&mut plain);
    }
    plain
}

/// The client's handshake messages come in small records, and those in small pieces.
fn connect(suite: SupportedCipherSuite, rng: &mut Rng) -> (ClientConnection, Box<Records>) {
    let (identity, folder) = (rcgen::generate_simple_self_signed(["a".into()]).unwrap(), tempfile::tempdir().unwrap());
    let file = folder.path().join("both.pem");
    std::fs::write(&file, identity.cert.pem() + &identity.signing_key.serialize_pem()).unwrap();
    let tls = Tls { certificates: vec![(file.clone(), file)], ..Tls::default() };
    let mut handshake = Handshake::new(Endpoint::load(&tls, &Config::default(), false).unwrap().config);

    let mut roots = RootCertStore::empty();
    roots.add(identity.cert.der().clone()).unwrap();
    let provider = CryptoProvider { cipher_suites: vec![suite], ..default_provider() };
    let config = ClientConfig::builder_with_provider(provider.into()).with_protocol_versions(&[suite.version()]);
    let mut config = config.unwrap().with_root_certificates(roots).with_no_client_auth();
    config.max_fragment_size = rng.bool().then_some(40);
    let mut client = ClientConnection::new(config.into(), "a".try_into().unwrap()).unwrap();
    client.set_buffer_limit(None);
    loop {
        let flight = sent_by(&mut client);
        assert!(!flight.is_empty(), "both sides wait");
        for piece in flight.chunks(rng.usize(1..100)) {
            handshake.input.extend_from_slice(piece);
            let progress = handshake.step();
            received_by(&mut client, &progress.output);
            match progress.outcome.unwrap() {
                Outcome::Unfinished(unfinished) => handshake = unfinished,
                Outcome::Finished { records, facts, rest } => {
                    assert_eq!((facts.cipher_suite, rest), (suite_name(suite), vec![]));
                    return (client, records);
                }
            }
        }
    }
}

#[test]
fn every_curve_that_a_config_may_name_is_available() {
    assert!(crate::config::CURVES.iter().all(|name| CURVES.iter().any(|(known, _)| known == name)));
}

fn suites_for_ecdsa() -> impl Iterator<Item = SupportedCipherSuite> {
    SUITES.into_iter().filter(|&suite| !suite_name(suite).contains("RSA"))
}

#[test]
fn records_carry_data_both_ways_across_any_cuts_and_key_updates() {
    for (seed, suite) in (0..12).zip(suites_for_ecdsa().collect::<Vec<_>>().into_iter().cycle()) {
        let (mut rng, mut pool) = (Rng::with_seed(seed), BufferPool::default());
        let (mut client, mut records) = connect(suite, &mut rng);
        for len in [1, 16_383, 16_384, 16_385, rng.usize(..50_000)] {
            if suite.tls13().is_some() && rng.bool() {
                client.refresh_traffic_keys().unwrap();
            }
            let data: Vec<_> = (0..len).map(|_| rng.u8(..3)).collect();
            client.writer().write_all(&data).unwrap();
            let (mut plain, mut wire, bits) = (Vec::new(), Vec::new(), rng.u32(1..17));
            for piece in sent_by(&mut client).chunks(rng.usize(1..1 << bits)) {
                records.open(piece, &mut plain, &mut pool).unwrap();
            }
            records.seal(plain.chunks(rng.usize(1..20_000)), &mut wire);
            assert!(received_by(&mut client, &wire) == data, "seed {seed}");
        }
        client.send_close_notify();
        assert_eq!(records.open(&sent_by(&mut client), &mut Vec::new(), &mut pool), Err(End::Closed));
    }
}

#[test]
fn a_changed_or_replayed_record_yields_nothing_and_neither_does_any_after_it() {
    for (seed, suite) in (0..).zip(suites_for_ecdsa()) {
        for replays in [false, true] {
            let mut rng = Rng::with_seed(seed);
            let (mut client, mut records) = connect(suite, &mut rng);
            let [first, mut second, third] = ["one", "two", "three"].map(|word| {
                client.writer().write_all(word.as_bytes()).unwrap();
                sent_by(&mut client)
            });
            let at = rng.usize(records::HEADER_BYTES..second.len());
            second[at] ^= 1;
            let (mut plain, mut pool) = (Vec::new(), BufferPool::default());
            for wire in [[&first[..], if replays { &first } else { &second }].concat(), third] {
                assert_eq!(records.open(&wire, &mut plain, &mut pool), Err(End::Fault(AlertDescription::BadRecordMac)));
            }
            assert_eq!(plain, b"one", "seed {seed}");
        }
    }
}
