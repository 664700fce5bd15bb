//! Keeps the manual in step with the tables of keys.

use std::collections::HashSet;
use std::fs;

use super::*;
use crate::config::reader::KeyAction;

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

struct Listing {
    /// As it stands in `docs/reference/compatibility.md`.
    row: String,
    supported: Vec<&'static str>,
}

fn listing<T>(block: &Block<T>) -> Listing {
    let mut seen = HashSet::new();
    block.names().for_each(|name| assert!(seen.insert(name), "{name} has two meanings"));
    let (mut cells, mut supported) = (<[Vec<String>; 3]>::default(), Vec::new());
    for key in block.keys {
        let column = match key.action {
            KeyAction::Set(_) | KeyAction::Nest(_) => 0,
            KeyAction::Ignored(_) => 1,
            KeyAction::Refused(_) => 2,
        };
        let aliases = if key.names.len() > 1 { format!(" (`{}`)", key.names[1..].join("`, `")) } else { String::new() };
        cells[column].push(format!("`{}`{aliases}", key.names[0]));
        supported.extend((column == 0).then_some(key.names[0]));
    }
    let name = if block.name.is_empty() { "The top".into() } else { format!("`{}`", block.name.replace(", ", "`, `")) };
    let cells: String = cells.iter().map(|cell| format!("{} |", format!(" {}", cell.join(", ")).trim_end())).collect();
    Listing { row: format!("| {name} |{cells}\n"), supported }
}

fn listings() -> Vec<Listing> {
    macro_rules! each {
        ($($block:path),*) => { vec![$(listing(&$block)),*] };
    }
    each! {
        TOP, authorization::BLOCK, authorization::USER, permissions::BLOCK, permissions::RULES, permissions::RESPONSES,
        accounts::ACCOUNT, accounts::LIMITS, accounts::JETSTREAM, accounts::MESSAGE_TRACE, sharing::EXPORT,
        sharing::LATENCY, sharing::IMPORT, sharing::REMOTE, mappings::DESTINATION, tls::BLOCK, tls::PAIR, tls::OCSP_PEER,
        tls::OCSP, tls::OCSP_CACHE, websocket::BLOCK, websocket::AUTHORIZATION, authorization::PROXIES,
        authorization::PROXY, cluster::BLOCK, cluster::AUTHORIZATION, gateway::BLOCK, gateway::AUTHORIZATION,
        gateway::REMOTE, leafnodes::BLOCK, leafnodes::AUTHORIZATION, leafnodes::USER, leaf_remotes::BLOCK,
        leaf_remotes::PROXY, compression::BLOCK, jetstream::BLOCK, jetstream::LIMITS, jetstream::BATCH, own::BLOCK
    }
}

/// The published crate has no docs directory.
fn page(name: &str) -> Option<String> {
    fs::read_to_string(format!("{ROOT}/docs/reference/{name}")).ok()
}

#[test]
fn every_block_is_among_the_listings() {
    let files = fs::read_dir(format!("{ROOT}/src/config/keys")).unwrap();
    let source: String = files.map(|file| fs::read_to_string(file.unwrap().path()).unwrap()).collect();
    let blocks = source.lines().filter(|line| line.starts_with("pub") && line.contains(": Block<"));
    assert_eq!(blocks.count(), listings().len());
}

#[test]
fn the_compatibility_page_says_what_becomes_of_every_key() {
    let Some(page) = page("compatibility.md") else { return };
    let table: String = listings().into_iter().map(|listing| listing.row).collect();
    assert!(page.contains(&table), "docs/reference/compatibility.md should hold these rows:\n{table}");
}

#[test]
fn the_configuration_page_explains_every_supported_key() {
    let Some(page) = page("configuration.md") else { return };
    let names = listings().into_iter().flat_map(|listing| listing.supported);
    assert_eq!(Vec::from_iter(names.filter(|name| !page.contains(&format!("`{name}`")))), [""; 0]);
}
