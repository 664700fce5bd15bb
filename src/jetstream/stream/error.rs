//! Why a command has not been carried out.

use crate::jetstream::api::ApiError;
use crate::store::Wait;

pub enum CommandError {
    /// The command is tried again from the head of the inbox.
    Wait,
    Refused(ApiError),
}

impl From<Wait> for CommandError {
    fn from(Wait: Wait) -> Self {
        Self::Wait
    }
}

impl From<ApiError> for CommandError {
    fn from(error: ApiError) -> Self {
        Self::Refused(error)
    }
}

#[inline]
pub fn refuse_if(is_refused: bool, error: impl FnOnce() -> ApiError) -> Result<(), CommandError> {
    if is_refused { Err(error().into()) } else { Ok(()) }
}
