//! Lets the system account delete every stream of an account, whether or not that account still has JetStream.
//!
//! The request goes to one stream at a time. Each deletes itself and hands the request back to the API, which answers
//! once none is left. So the answer, like that to a delete, confirms what is durable.

use tracing::info;

use crate::jetstream::Service;
use crate::jetstream::address::Address;
use crate::jetstream::api::response::Initiated;
use crate::jetstream::api::{ApiError, Request};
use crate::jetstream::catalog::account::JetStreamAccount;
use crate::jetstream::context::{Answer, Command, Context};

impl Context {
    /// Returns the stream that is to go next, unless this has answered.
    pub(in crate::jetstream) fn purge_account(
        &mut self,
        service: &Service,
        command: &Command<'_>,
        sender: &JetStreamAccount,
    ) -> Option<Address> {
        let message = &command.message;
        let Request { endpoint, body, .. } =
            Request::parse(message.subject, message.headers(), message.payload(), service.settings.strict)?;
        let name = String::from_utf8_lossy(endpoint.names(message.subject)[0]);
        let answer = if *sender.name != service.config().system_account {
            Answer::error(
                endpoint.response_type,
                &ApiError::stream_failed("only the system account can purge an account"),
            )
        } else if let Err(error) = body {
            Answer::error(endpoint.response_type, &error)
        } else if let Some(stream) = service.sublist.find_account(&name).and_then(|id| service.registry.last_listed(id))
        {
            return Some(stream);
        } else {
            info!("Purged the streams of account {name:?}");
            Answer::new(endpoint.response_type, &Initiated { initiated: true })
        };
        self.answer_now(command, &answer);
        None
    }
}
