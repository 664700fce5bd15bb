//! What copies and their origins need to know of each other across shards: the rules that span streams, how far each
//! copy has come, and which mirror answers for an origin that is away.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI64, AtomicU64};
use std::sync::{Arc, Mutex};

use hashbrown::HashSet;

use crate::base::ids::AccountId;
use crate::base::time::Timestamp;
use crate::jetstream::Service;
use crate::jetstream::api::stream::source::{OriginsInfo, Source, SourceInfo};
use crate::jetstream::api::{ApiError, StreamConfig};
use crate::subject::filters_overlap;

fn overlap(a: &str, b: &str) -> bool {
    filters_overlap(a.as_bytes(), b.as_bytes())
}

/// What lies behind an external origin is not known.
fn local_origins(config: &StreamConfig) -> impl Iterator<Item = &Source> {
    config.origins().iter().filter(|source| source.external.is_none())
}

impl Service {
    /// Holds a checked config against those of its origins that exist. A mirror takes `mirror_direct` from its origin.
    pub(in crate::jetstream) fn check_lineage(
        &self,
        account: AccountId,
        mut config: StreamConfig,
        pedantic: bool,
    ) -> Result<StreamConfig, ApiError> {
        let origins: Vec<_> = local_origins(&config).filter_map(|it| self.registry.config(account, &it.name)).collect();
        let externals = config.origins().iter().filter_map(|source| source.external.as_ref());
        let prefixes: HashSet<_> = externals.map(|it| &*it.deliver).filter(|it| !it.is_empty()).collect();
        for origin in &origins {
            if (1..origin.max_msg_size).contains(&config.max_msg_size) {
                return Err(ApiError::origin_takes_larger_messages(config.role()));
            }
            for (prefix, subject) in
                prefixes.iter().flat_map(|prefix| origin.subjects.iter().map(move |it| (prefix, it)))
            {
                if overlap(subject, &format!("{prefix}.{subject}")) {
                    return Err(ApiError::deliver_prefix_overlaps(prefix, subject));
                }
            }
        }
        drop(prefixes);
        if let Some(origin) = origins.first().filter(|_| config.mirror.is_some()) {
            if pedantic && config.mirror_direct != origin.allow_direct {
                return Err(ApiError::pedantic("origin stream has direct get set, mirror has it disabled"));
            }
            config.mirror_direct = origin.allow_direct;
        }
        if local_origins(&config).any(|first| self.leads_back(account, &config, first)) {
            return Err(ApiError::invalid_config("detected cycle"));
        }
        Ok(config)
    }

    /// Whether `config`'s messages could come back to it through `first`. Streams may source each other where their
    /// filters keep the two directions apart.
    fn leads_back(&self, account: AccountId, config: &StreamConfig, first: &Source) -> bool {
        let shares_subjects = |source: &Source| source.filters().any(|a| first.filters().any(|b| overlap(a, b)));
        let (mut to_visit, mut seen) = (vec![(first.name.clone(), true)], HashSet::new());
        while let Some((name, is_open)) = to_visit.pop() {
            if name == config.name {
                return true;
            }
            let Some(stream) = self.registry.config(account, &name) else { continue };
            for source in local_origins(&stream) {
                let (is_open, filter) = (is_open && shares_subjects(source), &source.filter_subject);
                let is_harmless = !is_open && !filter.is_empty() && !stream.overlaps(filter);
                if !(source.name == config.name && is_harmless) && seen.insert((source.name.clone(), is_open)) {
                    to_visit.push((source.name.clone(), is_open));
                }
            }
        }
        false
    }
}

/// How the copying of one origin stands. Its stream writes it, and any thread may read it.
#[derive(Default)]
pub struct SourceStatus {
    pub lag: AtomicU64,
    pub seq: AtomicU64,
    /// 0 for never.
    pub heard_at: AtomicI64,
    error: Mutex<Option<ApiError>>,
}

impl SourceStatus {
    pub fn set_error(&self, error: Option<ApiError>) {
        *self.error.lock().expect("a panic aborts") = error;
    }
}

/// One for each of a config's origins, in their order.
#[derive(Clone, Default)]
pub struct SourceStatuses(pub Option<Arc<[Arc<SourceStatus>]>>);

impl SourceStatuses {
    pub fn read(&self, config: &StreamConfig, now: Timestamp) -> OriginsInfo {
        let gauges = self.0.as_deref().unwrap_or_default();
        let mut infos = config.origins().iter().zip(gauges).map(|(source, gauge)| SourceInfo {
            name: source.name.clone(),
            external: source.external.clone(),
            lag: gauge.lag.load(Relaxed),
            seq: gauge.seq.load(Relaxed),
            active: Some(gauge.heard_at.load(Relaxed)).filter(|&at| at > 0).map_or(-1, |at| (now.0 - at).max(1)),
            error: gauge.error.lock().expect("a panic aborts").clone(),
            filter_subject: source.filter_subject.clone(),
            subject_transforms: source.subject_transforms.clone(),
        });
        OriginsInfo { mirror: config.mirror.as_ref().and_then(|_| infos.next()), sources: infos.collect() }
    }
}

/// The names under which a mirror answers direct gets. Each has one mirror at most, so a get has one answer.
#[derive(Default)]
pub struct DirectGetClaims(Mutex<HashSet<(AccountId, String)>>);

impl DirectGetClaims {
    pub fn claim(&self, account: AccountId, origin: &str) -> bool {
        self.0.lock().expect("a panic aborts").insert((account, origin.into()))
    }

    pub fn release(&self, account: AccountId, origin: String) {
        self.0.lock().expect("a panic aborts").remove(&(account, origin));
    }
}
