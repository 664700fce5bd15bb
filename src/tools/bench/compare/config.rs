//! The config files of one run, and what a client needs to get into a server that reads one.
//!
//! Passwords and keys are made afresh for each run, and go with its directory.

use std::fs;
use std::path::{Path, PathBuf};

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

use super::store::StoreDir;
use crate::tools::bench::BenchError;
use crate::tools::bench::scenario::{PREFIX_MARK, Permissions, Rules, Scenario, SyncInterval};
use crate::tools::client::{Credentials, Tls};

const USER: &str = "bench";

pub struct RunConfig {
    /// Absent if the run needs no config file.
    directory: Option<PathBuf>,
    /// What all of the run's servers have in their files.
    shared_text: String,
    pub credentials: Credentials,
    pub tls: Tls,
}

impl RunConfig {
    pub fn new(credentials: Credentials, tls: Tls) -> Self {
        Self { directory: None, shared_text: String::new(), credentials, tls }
    }

    /// Works out the settings that `load` calls for, with their files in `directory`, and takes on the credentials
    /// and the trust that go with it.
    pub fn prepare(&mut self, load: &Scenario, directory: &StoreDir) -> Result<(), BenchError> {
        let mut text = String::new();
        if load.kind.is_jetstream() {
            text += &jetstream_block(directory.path(), load.sync_interval);
        }
        if let Some(permissions) = &load.permissions {
            let password = nkeys::KeyPair::new_user().public_key();
            text += &authorization_block(&password, permissions, &load.prefix);
            self.credentials = Credentials::Password { user: USER.into(), password };
        }
        if load.tls {
            let files = ["ca.pem", "server.pem", "server.key"].map(|name| directory.path().join(name));
            let made =
                certificates().map_err(|error| BenchError::Input(format!("cannot make a certificate: {error}")))?;
            files.iter().zip(made).try_for_each(|(path, pem)| fs::write(path, pem).map_err(BenchError::write(path)))?;
            let [_, certificate, key] = files.each_ref().map(|path| quoted(&path.to_string_lossy()));
            text += &format!("tls {{\n  cert_file: {certificate}\n  key_file: {key}\n  timeout: 10\n}}\n");
            self.tls = Tls::load(Some(&files[0]), None, false).map_err(BenchError::Input)?;
        }
        self.directory = Some(directory.path().into());
        self.shared_text = text;
        Ok(())
    }

    /// Writes the config file of the server with this client port, if the run needs one. It ends with `own_text`.
    pub fn write(&self, port: u16, own_text: &str) -> Result<Option<PathBuf>, BenchError> {
        let Some(directory) = &self.directory else { return Ok(None) };
        let path = directory.join(format!("server-{port}.conf"));
        fs::write(&path, [&self.shared_text, own_text].concat()).map_err(BenchError::write(&path))?;
        Ok(Some(path))
    }
}

/// An authority's certificate, then the certificate and key that it gives a server on loopback. The keys are P-256.
fn certificates() -> Result<[String; 3], rcgen::Error> {
    let mut authority = CertificateParams::default();
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    authority.distinguished_name.push(DnType::CommonName, "corelay bench");
    let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate()?)?;
    let key = KeyPair::generate()?;
    let certificate = CertificateParams::new(["127.0.0.1".to_owned()])?.signed_by(&key, &authority)?;
    Ok([authority.pem(), certificate.pem(), key.serialize_pem()])
}

fn quoted(text: &str) -> String {
    format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\""))
}

fn jetstream_block(directory: &Path, sync_interval: Option<SyncInterval>) -> String {
    let sync_interval = sync_interval.map(|interval| format!("  sync_interval: \"{interval}\"\n")).unwrap_or_default();
    format!("jetstream {{\n  store_dir: {}\n{sync_interval}}}\n", quoted(&directory.to_string_lossy()))
}

fn authorization_block(password: &str, permissions: &Permissions, prefix: &str) -> String {
    let list = |key: &str, entries: &[String]| {
        let entries: Vec<_> = entries.iter().map(|entry| quoted(&entry.replace(PREFIX_MARK, prefix))).collect();
        if entries.is_empty() { String::new() } else { format!("      {key}: [{}]\n", entries.join(", ")) }
    };
    let block = |key: &str, rules: &Rules| {
        format!("    {key}: {{\n{}{}    }}\n", list("allow", &rules.allow), list("deny", &rules.deny))
    };
    let rules = block("publish", &permissions.publish) + &block("subscribe", &permissions.subscribe);
    format!(
        "authorization {{\n  users: [{{user: {USER}, password: \"{password}\", permissions: {{\n{rules}  }}}}]\n}}\n"
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_config_sets_only_what_the_scenario_does() {
        let plain = jetstream_block(Path::new(r#"/a "b"\c"#), None);
        assert_eq!(plain, "jetstream {\n  store_dir: \"/a \\\"b\\\"\\\\c\"\n}\n");
        for (written, set) in [("Always", "always"), ("2m", "120s"), ("1.5s", "1500ms")] {
            let text = jetstream_block(Path::new("/a"), Some(written.parse().unwrap()));
            assert!(text.ends_with(&format!("  sync_interval: \"{set}\"\n}}\n")), "{text}");
        }
    }

    #[test]
    fn rules_follow_the_prefix_and_an_empty_list_is_left_out() {
        let publish = Rules { allow: vec!["{prefix}.>".into(), "a".into()], deny: Vec::new() };
        let text = authorization_block("p", &Permissions { publish, ..Permissions::default() }, "x.y");
        assert!(text.contains(r#"allow: ["x.y.>", "a"]"#) && !text.contains("deny"), "{text}");
    }
}
