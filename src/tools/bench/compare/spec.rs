//! What follows `--server` or `--peer`: a command to start, the URL of a running server, or saved results.

use std::path::{Path, PathBuf};

use super::binary::{CommandLine, redacted};
use crate::base::text::printable;
use crate::tools::bench::BenchError;
use crate::tools::bench::results::Saved;
use crate::tools::client::ServerUrl;

/// What `--out` calls the results in its directory.
const RESULTS_FILE: &str = "results.json";

pub struct Spec {
    /// As given, or else made from the rest.
    pub label: String,
    pub target: Target,
}

pub enum Target {
    Command(CommandLine),
    Url(ServerUrl),
    Saved(Box<Saved>),
}

impl Spec {
    /// Reads saved results, and neither starts nor connects to anything.
    pub fn parse(text: &str) -> Result<Self, BenchError> {
        // A path alone needs no quotes.
        let is_path = Path::new(text).exists() || ResultsPath::parse(text).is_some_and(|path| path.file.exists());
        let parsed = if is_path { Some((None, CommandLine::of_binary(text))) } else { CommandLine::parse(text) };
        let (label, line) = parsed.ok_or_else(|| {
            // With a quote left open, there is no telling where a secret ends.
            let words = shlex::split(text).unwrap_or_else(|| text.split_whitespace().take(1).map(Into::into).collect());
            BenchError::Launch {
                command: redacted(&words),
                reason: "it names no binary, or leaves a quote open".into(),
            }
        })?;
        let word = line.binary();
        let (own_label, target) = if is_url(word) {
            let url: ServerUrl = word.parse()?;
            (url.to_string(), Target::Url(url))
        } else if let Some(path) = ResultsPath::parse(word) {
            (path.label(), Target::Saved(Box::new(path.read()?)))
        } else {
            return Ok(Self { label: label.unwrap_or_else(|| line.file_name()), target: Target::Command(line) });
        };
        if !line.is_one_word() {
            return Err(BenchError::Input(format!("{own_label}: only a binary takes variables and arguments")));
        }
        Ok(Self { label: label.unwrap_or(own_label), target })
    }
}

/// Whether it has a scheme, or is `HOST:PORT` and no file.
fn is_url(word: &str) -> bool {
    let has_port = word.rsplit_once(':').is_some_and(|(_, port)| port.bytes().all(|byte| byte.is_ascii_digit()));
    word.contains("://") || (has_port && !word.contains('/') && !Path::new(word).exists())
}

/// `FILE.json[#SERVER]` or `DIRECTORY[#SERVER]`
struct ResultsPath<'a> {
    file: PathBuf,
    server: Option<&'a str>,
}

impl<'a> ResultsPath<'a> {
    fn parse(word: &'a str) -> Option<Self> {
        // Both a path and a label may hold the mark.
        let splits = word.match_indices('#').map(|(at, _)| (&word[..at], Some(&word[at + 1..])));
        splits.chain([(word, None)]).find_map(|(path, server)| {
            let path = Path::new(path);
            let inside = path.join(RESULTS_FILE);
            // A bare word may be a binary on the PATH, beside a directory of the same name.
            if path.is_dir() && (inside.exists() || word.contains('/')) {
                return Some(Self { file: inside, server });
            }
            path.extension()?.eq_ignore_ascii_case("json").then(|| Self { file: path.into(), server })
        })
    }

    fn label(&self) -> String {
        let directory = self.file.parent().and_then(Path::file_name).filter(|_| self.file.ends_with(RESULTS_FILE));
        let name = directory.or(self.file.file_stem()).unwrap_or_default().to_string_lossy();
        printable(self.server.map_or(name.to_string(), |server| format!("{name}#{server}")).as_bytes())
    }

    fn read(&self) -> Result<Saved, BenchError> {
        let shown = printable(self.file.as_os_str().as_encoded_bytes());
        Saved::read(&self.file, self.server).map_err(|problem| BenchError::Input(format!("{shown}: {problem}")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_is_told_from_a_command_and_its_login_is_never_shown() {
        for (text, label, is_url) in [
            ("nats://ann:s3cret@127.0.0.1:1", "nats://127.0.0.1:1", true),
            ("staging: tls://localhost", "staging", true),
            ("localhost:4333", "nats://localhost:4333", true),
            ("A=b builds/v:2 -D", "v:2", false),
        ] {
            let spec = Spec::parse(text).unwrap();
            assert_eq!((spec.label.as_str(), matches!(spec.target, Target::Url(_))), (label, is_url));
        }
        for text in ["nats://ann:s3cret@localhost -js", "nats://ann:s3cret'@localhost", "http://ann:s3cret@localhost"] {
            let error = Spec::parse(text).err().unwrap().to_string();
            assert!(!error.contains("s3cret"), "{error}");
        }
    }

    #[test]
    fn saved_results_are_named_after_their_file_or_directory() {
        let label = |word| ResultsPath::parse(word).map(|path| path.label());
        assert_eq!(label("runs/Before.JSON").unwrap(), "Before");
        assert_eq!(label("monday/results.json#corelay #2").unwrap(), "monday#corelay #2");
        assert_eq!(label("target/release/corelay"), None);
    }
}
