//! The flags of `corelay store import`, and the directories that it refuses.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::Args;

use super::bench::LoginArgs;
use super::read_only_disk::ReadOnlyDisk;
use crate::driver::RealDisk;
use crate::store::{Disk, Folder, RootError};
use crate::tools::bench::units::TimeSpan;
use crate::tools::client::{Credentials, ServerUrl};
use crate::tools::migrate::{self, ImportError, Options, Progress, Source, Tally};

#[derive(Args)]
pub struct ImportArgs {
    /// The running server, as `nats://[USER:PASSWORD@ | TOKEN@ | SEED@]HOST[:PORT]`, or the same with `tls://`
    #[arg(long, value_name = "URL")]
    from: String,
    /// The directory that corelay will be given as -sd or store_dir. It is made if need be
    #[arg(long, value_name = "DIR", alias = "store_dir")]
    store_dir: PathBuf,
    /// The account on corelay that gets the streams [default: the one that an earlier run filled, or else the one that
    /// has the name of the source's]
    #[arg(long, value_name = "NAME", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    account: Option<String>,
    /// Import only this stream; it may be repeated
    #[arg(long = "stream", value_name = "NAME")]
    streams: Vec<String>,
    /// Remove, empty or replace a copy, or a consumer's, where the source has lost or deleted its own
    #[arg(long)]
    overwrite: bool,
    /// Say what a run would do, and write nothing
    #[arg(long)]
    dry_run: bool,
    /// How long the server may stay silent before a request is made again
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = super::bench::parse_timeout)]
    timeout: TimeSpan,
    #[command(flatten)]
    login: LoginArgs,
    /// File with a user's JWT and seed, for a server in operator mode
    #[arg(long, value_name = "FILE", conflicts_with_all = ["user", "token", "nkey"])]
    creds: Option<PathBuf>,
}

pub fn main(args: ImportArgs) -> ExitCode {
    let mut progress = Progress::default();
    let is_dry_run = args.dry_run;
    match run(args, &mut progress) {
        Ok(tally) => {
            progress.say(&tally.summary(is_dry_run));
            if tally.is_success() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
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
        ImportError::Source(crate::tools::client::ClientError::NoResponders) => {
            format!("cannot import from {shown}: it has no JetStream")
        }
        ImportError::Source(error) => format!("cannot import from {shown}: {error}"),
        ImportError::Store(RootError::InUse) => {
            format!("cannot import into {dir:?}: it is in use by a broker or another import; stop that first")
        }
        ImportError::Store(RootError::NatsServer(place)) => {
            format!("cannot import into {dir:?}: it holds nats-server's data (in {place}); choose a new directory")
        }
        error => format!("cannot import into {dir:?}: {error}"),
    };
    let root = find_root(dir).map_err(|error| explain(error.into()))?;
    let lock = || lock_store(&root, args.dry_run).map_err(|error| explain(error.into()));
    // A source that cannot be reached leaves no new directory behind.
    let existing = root.exists().then(lock).transpose()?;
    let mut source = Source::connect(url, tls, args.timeout.duration()).map_err(|error| explain(error.into()))?;
    let disk = existing.map_or_else(lock, Ok)?;
    let options = Options {
        root,
        account: args.account,
        streams: args.streams,
        overwrites: args.overwrite,
        is_dry_run: args.dry_run,
    };
    migrate::run(&mut source, &*disk, &options, progress).map_err(explain)
}

/// Only a real run makes the directory.
fn lock_store(root: &Path, is_dry_run: bool) -> Result<Box<dyn Disk>, RootError> {
    Ok(match (is_dry_run, root.exists()) {
        (false, _) => Box::new(RealDisk::lock(root)?),
        (true, true) => Box::new(ReadOnlyDisk::lock(root)?),
        (true, false) => Box::new(ReadOnlyDisk::absent(root)),
    })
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
