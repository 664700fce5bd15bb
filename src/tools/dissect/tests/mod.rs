//! Whole captures, built here, against what must be listed for them.

mod formats;
mod links;
mod listing;
mod streams;

use super::fuzz::{conversation, dissect, objects, sample};
use super::synthetic::{ACK, CLIENT, FIN, RAW_IP, SERVER, SYN, Wire, pcap};
use super::{Form, Settings};

const WHOLE: usize = 1 << 18;

fn wire() -> Wire {
    Wire::new("10.0.0.1:50000", "10.0.0.2:4222")
}

/// Each summary line from the operation's name on, and each warning from its text on.
fn brief_with(capture: &[u8], settings: &Settings) -> (Vec<String>, Vec<String>) {
    let (output, warnings) = dissect(capture, settings);
    let operations = output.lines().map(|line| line.split_whitespace().skip(6).collect::<Vec<_>>().join(" "));
    let warnings = warnings.lines().map(|line| {
        let text = line.trim_start_matches("corelay: warning: ");
        if text.starts_with("frame ") { text.split_once(": ").unwrap().1.into() } else { text.into() }
    });
    (operations.collect(), warnings.collect())
}

fn brief(capture: &[u8]) -> (Vec<String>, Vec<String>) {
    brief_with(capture, &Settings::default())
}

#[track_caller]
fn assert_lists(packets: &[Vec<u8>], operations: &[&str], warnings: &[&str]) {
    let listed = brief(&pcap(RAW_IP, WHOLE, packets));
    assert_eq!(listed.0, operations, "{:?}", listed.1);
    assert_eq!(listed.1, warnings);
}
