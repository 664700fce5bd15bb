//! The rig's logins and TLS, and the scenarios that configure them.

use std::fs;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use tempfile::TempDir;

use crate::first_case;
use crate::support::{Server, bench, error_of, json_of, path_in, server_binary, take_turn};

const BRIEFLY: &str = "--warmup 0 --duration 100ms";

fn serve(directory: &TempDir, config: &str) -> Server {
    fs::write(directory.path().join("conf"), config).unwrap();
    Server::start_with(&["-c", &path_in(directory, "conf")])
}

/// Success means that every message was verified. Returns the report as text.
fn assert_runs(arguments: &str) -> String {
    let report = json_of(&mut bench(&format!("{arguments} {BRIEFLY}")));
    assert_eq!(first_case(&report)["runs"].as_array().unwrap().len(), 1, "{arguments}");
    report.to_string()
}

/// Writes `ca.pem`, and a certificate and key for each of `server` and `client`. Returns a `tls` block with `extra`.
fn tls_block(directory: &TempDir, extra: &str) -> String {
    let mut authority = CertificateParams::default();
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    authority.distinguished_name.push(DnType::CommonName, "authority");
    let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap();
    fs::write(path_in(directory, "ca.pem"), authority.pem()).unwrap();
    for name in ["server", "client"] {
        let key = KeyPair::generate().unwrap();
        let certificate = CertificateParams::new(["127.0.0.1".into()]).unwrap().signed_by(&key, &authority).unwrap();
        fs::write(path_in(directory, &format!("{name}.pem")), certificate.pem()).unwrap();
        fs::write(path_in(directory, &format!("{name}.key")), key.serialize_pem()).unwrap();
    }
    let [ca, cert, key] = ["ca.pem", "server.pem", "server.key"].map(|name| path_in(directory, name));
    format!("tls {{ ca_file: {ca:?}, cert_file: {cert:?}, key_file: {key:?}, timeout: 30, {extra} }}\n")
}

#[test]
fn each_kind_of_credentials_logs_in_and_stays_out_of_the_report() {
    let (directory, key) = (tempfile::tempdir().unwrap(), nkeys::KeyPair::new_user());
    let (seed, seed_file) = (key.seed().unwrap(), path_in(&directory, "seed"));
    fs::write(&seed_file, &seed).unwrap();
    for (authorization, in_url, in_flags) in [
        ("user: ann, password: s3cret".into(), "ann:s3cret", "--user ann --password s3cret".into()),
        ("token: s3cret".into(), "s3cret", "--token s3cret".into()),
        (format!("users: [{{nkey: {}}}]", key.public_key()), &seed, format!("--nkey {seed_file}")),
    ] {
        let server = serve(&directory, &format!("authorization {{ timeout: 30, {authorization} }}"));
        let address = format!("127.0.0.1:{}", server.port);
        for login in [format!("{in_url}@{address}"), format!("wrong@{address} {in_flags}")] {
            let report = assert_runs(&format!("small --server {login}"));
            assert!(!report.contains("s3cret") && !report.contains(&seed));
        }
        assert!(error_of(&mut bench(&format!("small --server {address}"))).contains("it refused the login"));
    }
}

#[test]
fn loads_are_verified_over_tls_and_the_server_must_be_trusted() {
    let directory = tempfile::tempdir().unwrap();
    let server = serve(&directory, &tls_block(&directory, ""));
    let target = format!("--server tls://127.0.0.1:{}", server.port);
    for load in ["medium", "large --size 500KiB", "reqrep --connections 5"] {
        assert_runs(&format!("{load} {target} --tlsca {}", path_in(&directory, "ca.pem")));
    }
    assert!(error_of(&mut bench(&format!("small {target}"))).contains("TLS failed: invalid peer certificate"));
    let key = path_in(&directory, "server.key");
    assert!(error_of(&mut bench(&format!("small {target} --tlsca {key}"))).contains("holds no certificate"));
}

#[test]
fn the_handshake_may_come_first_and_show_a_certificate() {
    let directory = tempfile::tempdir().unwrap();
    let server = serve(&directory, &tls_block(&directory, "verify: true, handshake_first: true"));
    let [ca, cert, key] = ["ca.pem", "client.pem", "client.key"].map(|name| path_in(&directory, name));
    let anonymous = format!("small --server 127.0.0.1:{} --tlsfirst --tlsca {ca}", server.port);
    assert_runs(&format!("{anonymous} --tlscert {cert} --tlskey {key}"));
    error_of(&mut bench(&anonymous));
}

#[test]
fn compare_configures_permissions_and_tls_and_leaves_no_key_behind() {
    let (_turn, directory, binary) = (take_turn(), tempfile::tempdir().unwrap(), server_binary());
    let compare = |scenarios: &str| {
        let mut command = bench(&format!("compare {scenarios} --runs 1 --no-baselines --prefix other {BRIEFLY}"));
        command.args(["--server", &format!("a: {binary:?}"), "--peer", &format!("b: {binary:?}")]);
        command.current_dir(&directory);
        command
    };
    let report = json_of(&mut compare("medium-permissions medium-tls"));
    let [permissions, tls] = [0, 1].map(|index| &report["scenarios"][index]["verdicts"][1]);
    assert!(permissions["unsecured"].is_number() && permissions["target"] == 0.85, "{permissions}");
    assert!(tls["peer"].is_number() && tls.get("unsecured").is_none(), "{tls}");
    assert_eq!(fs::read_dir(&directory).unwrap().count(), 0);

    fs::write(directory.path().join("denied.toml"), "[permissions.publish]\ndeny = ['{prefix}.>']").unwrap();
    let output = compare("denied.toml").output().unwrap();
    assert!(String::from_utf8_lossy(&output.stderr).contains("Permissions Violation for Publish to \"other.0\""));
}
