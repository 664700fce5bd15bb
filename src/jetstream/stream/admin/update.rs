//! Changes a stream's config. No crash can leave two streams with one subject: the catalog grants the new subjects before
//! the stream takes the config, and frees the old ones only once that is durable.

use std::sync::Arc;

use crate::jetstream::api::advisory::{Action, Advisory};
use crate::jetstream::api::response::StreamInfo;
use crate::jetstream::api::{Retention, StreamConfig};
use crate::jetstream::catalog::Proposal;
use crate::jetstream::context::Context;
use crate::jetstream::stream::error::CommandError;
use crate::jetstream::stream::ingest::Ingest;
use crate::jetstream::stream::state::OwedSweep;
use crate::jetstream::stream::{Stage, Stream};
use crate::store::CommitId;

/// The steps of an update, in order.
pub enum Progress {
    /// The catalog has been asked for what this config needs. If the disk fails meanwhile, the stopped stream keeps that
    /// claim until it is deleted or the server restarts.
    Proposed(Proposal, Arc<StreamConfig>),
    /// The stream has the new config, and this commit covers that.
    Applied(CommitId),
    /// The catalog has been asked to free the old subjects.
    Confirmed(Proposal),
}

impl Stream {
    pub(in crate::jetstream::stream) fn update(
        &mut self,
        cx: &mut Context,
        config: StreamConfig,
        pedantic: bool,
    ) -> Result<StreamInfo, CommandError> {
        if !self.is_midway() {
            let config = self.check_update(cx, config, pedantic)?;
            self.consumer_manager().make_feeds_durable(cx, &config)?;
            self.stage = Stage::Updating(Progress::Proposed(cx.host.propose_update(self.address, &config), config));
        }
        if let Stage::Updating(Progress::Proposed(proposal, config)) = &self.stage {
            let config = Arc::clone(config);
            proposal.outcome().ok_or_else(|| self.retry_soon(cx))??;
            self.adopt_config(cx, config);
        }
        self.enforce_limits(cx)?;
        if let Stage::Updating(Progress::Applied(commit)) = self.stage {
            // On a full disk the old subjects stay claimed, so that a delete behind this can make room.
            if commit <= self.state.store().committed() {
                self.stage = Stage::Updating(Progress::Confirmed(cx.host.confirm_update(self.address)));
            } else if self.state.store().is_writing() {
                return Err(CommandError::Wait);
            }
        }
        if matches!(&self.stage, Stage::Updating(Progress::Confirmed(proposal)) if proposal.outcome().is_none()) {
            return Err(self.retry_soon(cx).into());
        }
        Ok(self.info(cx)?)
    }

    /// Returns the config with its defaults filled in, if the stream and its consumers allow it.
    fn check_update(
        &self,
        cx: &Context,
        config: StreamConfig,
        pedantic: bool,
    ) -> Result<Arc<StreamConfig>, CommandError> {
        let config = config.checked(&self.js_account.effective_limits().streams, pedantic)?;
        let config = cx.host.check_origins(self.address.account, config, pedantic)?;
        StreamConfig::check_update(self.state.config(), &config)?;
        let config = Arc::new(config.settle_seal());
        config.check_consumers(self.state.consumers().iter().map(|consumer| consumer.config()))?;
        Ok(config)
    }

    fn adopt_config(&mut self, cx: &mut Context, config: Arc<StreamConfig>) {
        let host = Arc::clone(&cx.host);
        self.subscriptions.listen(&*host, Some(self.state.config()), Some(&config));
        self.batches.follow(&config);
        self.ingest = Ingest::new(&*host, &config, cx.random());
        self.cleanup.follow_config(&config);
        self.summaries.invalidate();
        if config.retention != self.state.config().retention && config.retention == Retention::Interest {
            self.add_sweep(OwedSweep::of_everything());
        }
        self.prepare_promotion(&config);
        self.state.set_config(config);
        self.follow_origins(&*host);
        self.state.store_mut().require();
        self.stage = Stage::Updating(Progress::Applied(self.state.store().required()));
        self.advise(cx, &Advisory::Stream { stream: &self.state.config().name.clone(), action: Action::Modify });
    }
}
