//! The flags of `corelay store import`, and the directories that it refuses.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::Args;

use super::bench::LoginArgs;
use crate::bench::units::Nanos;
use crate::client::{Credentials, ServerUrl, printable};
use crate::config::GLOBAL_ACCOUNT;
use crate::driver::RealDisk;
use crate::import::{self, ImportError, Options, Progress, Source, Tally, counted};
use crate::store::{Folder, RootError};

#[derive(Args)]
pub struct ImportArgs {
    /// The running server, as `nats://[USER:PASSWORD@ | TOKEN@ | SEED@]HOST[:PORT]`, or the same with `tls://`
    #[arg(long, value_name = "URL")]
    from: String,
    /// The directory that corelay will be given as -sd or store_dir. It is made if need be
    #[arg(long, value_name = "DIR", alias = "store_dir")]
    store_dir: PathBuf,
    /// The account on corelay that gets the streams. The login decides whose they are at the source
    #[arg(long, value_name = "NAME", default_value = GLOBAL_ACCOUNT, value_parser = clap::builder::NonEmptyStringValueParser::new())]
    account: String,
    /// Import only this stream; it may be repeated
    #[arg(long = "stream", value_name = "NAME")]
    streams: Vec<String>,
    /// How long the server may stay silent before a request is made again
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = super::bench::parse_timeout)]
    timeout: Nanos,
    #[command(flatten)]
    login: LoginArgs,
    /// File with a user's JWT and seed, for a server in operator mode
    #[arg(long, value_name = "FILE", conflicts_with_all = ["user", "token", "nkey"])]
    creds: Option<PathBuf>,
}

pub fn main(args: ImportArgs) -> ExitCode {
    let mut progress = Progress::default();
    match run(args, &mut progress) {
        Ok(tally) => {
            progress.say(&summarize(&tally));
            if tally.failed == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
        }
        Err(problem) => super::report(&problem, ExitCode::from(2)),
    }
}

fn run(args: ImportArgs, progress: &mut Progress) -> Result<Tally, String> {
    let mut url = args.from.parse::<ServerUrl>().map_err(|error| error.to_string())?;
    let given = args.login.credentials().map_err(|error| error.to_string())?;
    url.credentials =
        args.creds.as_deref().map(Credentials::from_creds_file).transpose()?.or(given).unwrap_or(url.credentials);
    let (tls, shown, dir) = (args.login.tls().map_err(|error| error.to_string())?, url.to_string(), &args.store_dir);
    let explain = |error: ImportError| match error {
        ImportError::Source(crate::client::ClientError::NoResponders) => {
            format!("cannot import from {shown}: it has no JetStream")
        }
        ImportError::Source(error) => format!("cannot import from {shown}: {error}"),
        ImportError::Store(RootError::InUse) => {
            format!("cannot import into {dir:?}: it is in use by a broker or another import; stop that first")
        }
        ImportError::Store(RootError::NatsServer(place)) => {
            format!("cannot import into {dir:?}: it holds nats-server's data (in {place}); choose a new directory")
        }
        ImportError::Store(error) => format!("cannot import into {dir:?}: {error}"),
    };
    let root = find_root(dir).map_err(|error| explain(error.into()))?;
    let lock = || RealDisk::lock(&root).map_err(|error| explain(error.into()));
    // A source that cannot be reached leaves no new directory behind.
    let existing = root.exists().then(lock).transpose()?;
    let mut source = Source::connect(url, tls, args.timeout.duration()).map_err(|error| explain(error.into()))?;
    let disk = existing.map_or_else(lock, Ok)?;
    let (from, account) = (printable(source.identity().as_bytes()), printable(args.account.as_bytes()));
    progress.say(&format!("Importing from {from} into account {account} of {}", root.display()));
    if source.account().is_some_and(|there| there != GLOBAL_ACCOUNT) && args.account == GLOBAL_ACCOUNT {
        progress.say("note: a broker that has accounts does not serve $G; --account names another");
    }
    import::run(&mut source, &disk, &Options { account: args.account, streams: args.streams }, progress)
        .map_err(explain)
}

/// The `jetstream` directory, whether it was given or its parent. It changes nothing.
fn find_root(dir: &Path) -> Result<PathBuf, RootError> {
    let root = if dir.join("corelay.json").is_file() { dir.to_owned() } else { dir.join("jetstream") };
    // nats-server has a directory for each account, even one with no stream yet, and takes either path as its store_dir.
    let entries =
        [dir, &root].into_iter().filter_map(|dir| dir.read_dir().ok()).flatten().flatten().map(|it| it.path());
    let is_account =
        |path: &PathBuf| *path != root && path.join(Folder::PARENT).is_dir() && !path.join("corelay.json").exists();
    let account = { entries }.find(is_account);
    match account {
        Some(account) => Err(RootError::NatsServer(account.join(Folder::PARENT).display().to_string())),
        None => Ok(root),
    }
}

fn summarize(&Tally { verified, changing, removed, left_out, failed }: &Tally) -> String {
    let mut text = format!("{} imported and verified", counted(verified, "stream"));
    let others = [
        (changing, "still changing (stop the publishers and run this again)"),
        (removed, "removed"),
        (left_out, "left out"),
        (failed, if failed == 1 { "stream or consumer NOT IMPORTED" } else { "streams or consumers NOT IMPORTED" }),
    ];
    text.extend(others.iter().filter(|(count, _)| *count > 0).map(|(count, what)| format!(", {count} {what}")));
    text
}
