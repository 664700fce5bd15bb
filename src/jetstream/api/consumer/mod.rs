//! A consumer's config, the rules that it must keep, and the requests that steer it.

pub mod admission;
pub mod config;
pub mod control;
pub mod dead_letter;
mod extensions;
pub mod priority;
pub mod pull;
pub mod rules;
