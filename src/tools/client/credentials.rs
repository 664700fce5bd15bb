//! What a client presents in CONNECT. Nothing here prints a secret, and an nkey's seed never leaves the process.

use std::path::Path;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use nkeys::KeyPair;
use serde_json::{Value, json};

use crate::base::text::{Text, printable};

const SEED_FILE_BYTES_MAX: u64 = 64 << 10;

#[derive(Clone, Default, PartialEq, Eq)]
pub enum Credentials {
    #[default]
    None,
    Token(String),
    Password {
        user: String,
        password: String,
    },
    /// A user's valid seed.
    Nkey(String),
    /// The same, with the JWT that a server in operator mode asks for.
    Jwt {
        jwt: Box<str>,
        seed: String,
    },
}

impl Credentials {
    /// A user's seed is taken for what it is, since sending it as a token would give it away.
    pub fn token_or_seed(secret: String) -> Self {
        if is_user_seed(&secret) { Self::Nkey(secret) } else { Self::Token(secret) }
    }

    /// Reads a file that holds a user's seed, alone or among other lines.
    pub fn from_seed_file(path: &Path) -> Result<Self, String> {
        Self::read_file(path).map(|(seed, _)| Self::Nkey(seed))
    }

    /// Reads a file that holds a user's JWT and seed.
    pub fn from_creds_file(path: &Path) -> Result<Self, String> {
        let (seed, text) = Self::read_file(path)?;
        let jwt = text.split_whitespace().find(|word| word.starts_with("eyJ") && word.split('.').count() == 3);
        let lack = || format!("{}: it holds no user's JWT", printable(path.as_os_str().as_encoded_bytes()));
        jwt.map(|jwt| Self::Jwt { jwt: jwt.into(), seed }).ok_or_else(lack)
    }

    /// That of a user who has a seed.
    pub fn public_key(&self) -> Option<String> {
        let (Self::Nkey(seed) | Self::Jwt { seed, .. }) = self else { return None };
        KeyPair::from_seed(seed).ok().map(|key| key.public_key())
    }

    /// The seed in a file, and all its text.
    fn read_file(path: &Path) -> Result<(String, String), String> {
        if path.to_str().is_some_and(is_user_seed) {
            return Err("an nkey is given as the path of the file that holds its seed".into());
        }
        let shown = printable(path.as_os_str().as_encoded_bytes());
        let text = Text::read(path, SEED_FILE_BYTES_MAX).map_err(|error| format!("{shown}: {error}"))?.lossy();
        let seed = text.split_whitespace().find(|word| is_user_seed(word));
        seed.map(|seed| (seed.into(), text.clone()))
            .ok_or_else(|| format!("{shown}: it holds no user's nkey seed, which is 58 characters that begin with SU"))
    }

    /// Adds them to CONNECT's options. `nonce` is from the server's INFO.
    pub(super) fn present(&self, nonce: &str, options: &mut Value) {
        match self {
            Self::None => {}
            Self::Token(token) => options["auth_token"] = json!(token),
            Self::Password { user, password } => {
                options["user"] = json!(user);
                options["pass"] = json!(password);
            }
            Self::Nkey(seed) | Self::Jwt { seed, .. } => {
                let key = KeyPair::from_seed(seed).expect("the seed was checked");
                let signature = key.sign(nonce.as_bytes()).expect("a key made from a seed can sign");
                match self {
                    Self::Jwt { jwt, .. } => options["jwt"] = json!(jwt),
                    _ => options["nkey"] = json!(key.public_key()),
                }
                options["sig"] = json!(URL_SAFE_NO_PAD.encode(signature));
            }
        }
    }
}

fn is_user_seed(text: &str) -> bool {
    text.starts_with("SU") && text.len() == 58 && KeyPair::from_seed(text).is_ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_seed_signs_the_nonce_and_is_not_sent() {
        let key = KeyPair::new_user();
        let (seed, mut options) = (key.seed().unwrap(), json!({}));
        Credentials::token_or_seed(seed.clone()).present("nonce", &mut options);
        assert_eq!(options["nkey"], key.public_key());
        key.verify(b"nonce", &URL_SAFE_NO_PAD.decode(options["sig"].as_str().unwrap()).unwrap()).unwrap();
        assert!(!options.to_string().contains(&seed));
    }

    #[test]
    fn a_creds_file_gives_its_jwt_and_a_signature() {
        let (file, key) = (tempfile::NamedTempFile::new().unwrap(), KeyPair::new_user());
        let (seed, mut options) = (key.seed().unwrap(), json!({}));
        std::fs::write(&file, format!("-----BEGIN NATS USER JWT-----\r\neyJa.b.c\r\n------END\r\n{seed}\r\n")).unwrap();
        Credentials::from_creds_file(file.path()).unwrap().present("nonce", &mut options);
        assert_eq!((&options["jwt"], options.get("nkey")), (&json!("eyJa.b.c"), None));
        key.verify(b"nonce", &URL_SAFE_NO_PAD.decode(options["sig"].as_str().unwrap()).unwrap()).unwrap();
        std::fs::write(&file, &seed).unwrap();
        assert!(Credentials::from_creds_file(file.path()).is_err_and(|error| error.ends_with("no user's JWT")));
    }

    #[test]
    fn a_seed_file_may_be_saved_on_windows_and_a_mistake_shows_no_secret() {
        let (file, seed) = (tempfile::NamedTempFile::new().unwrap(), KeyPair::new_user().seed().unwrap());
        std::fs::write(&file, format!("\u{feff}{seed}\r\n")).unwrap();
        assert!(Credentials::from_seed_file(file.path()) == Ok(Credentials::Nkey(seed.clone())));
        std::fs::write(&file, &seed[..57]).unwrap();
        for path in [file.path(), Path::new(&seed)] {
            assert!(Credentials::from_seed_file(path).is_err_and(|error| !error.contains(&seed[..20])));
        }
    }
}
