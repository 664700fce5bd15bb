//! Display filters, in Wireshark's syntax and with its meaning.
//!
//! A comparison is false where its field is absent. Where a field repeats, `!=` and `===` must hold for all its values,
//! and the other operators for any.

mod lexer;
mod literal;
mod parser;
#[cfg(test)]
mod tests;

use std::cmp::Ordering;

use memchr::memmem::Finder;
use regex::bytes::Regex;

use super::fields::{Field, Value};
use super::item::Item;
use literal::Literal;

pub struct Filter(Expression);

/// Its text is a single line.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{problem} (at character {column})")]
pub struct FilterError {
    problem: String,
    column: usize,
}

/// Chains are lists, so that only parentheses and negations nest.
enum Expression {
    Or(Vec<Expression>),
    Xor(Vec<Expression>),
    And(Vec<Expression>),
    Not(Box<Expression>),
    Exists(Field),
    Any(Field, Test),
    All(Field, Test),
}

enum Test {
    Compare(Relation, Literal),
    /// Ranges with both ends included.
    In(Vec<(Literal, Literal)>),
    Contains(Box<Finder<'static>>),
    Matches(Regex),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Relation {
    Equal,
    Unequal,
    Less,
    AtMost,
    Greater,
    AtLeast,
}

impl Filter {
    /// A blank filter selects everything.
    pub fn parse(text: &str) -> Result<Self, FilterError> {
        parser::parse(text).map(Self).map_err(|(at, problem)| {
            let problem = super::output::one_line(problem.as_bytes());
            FilterError { problem, column: text[..at].chars().count() + 1 }
        })
    }

    pub fn selects(&self, item: &Item<'_>) -> bool {
        self.0.holds(item)
    }
}

impl Expression {
    fn holds(&self, item: &Item<'_>) -> bool {
        match self {
            Self::Or(parts) => parts.iter().any(|part| part.holds(item)),
            Self::Xor(parts) => parts.iter().fold(false, |odd, part| odd != part.holds(item)),
            Self::And(parts) => parts.iter().all(|part| part.holds(item)),
            Self::Not(inner) => !inner.holds(item),
            Self::Exists(field) => field.any(item, &mut |_| true),
            Self::Any(field, test) => field.any(item, &mut |value| test.passes(value)),
            Self::All(field, test) => {
                let mut exists = false;
                let has_exception = field.any(item, &mut |value| {
                    exists = true;
                    !test.passes(value)
                });
                exists && !has_exception
            }
        }
    }
}

impl Test {
    fn passes(&self, value: Value<'_>) -> bool {
        match (self, value) {
            (Self::Compare(relation, literal), _) => relation.allows(literal.rank(value)),
            (Self::In(ranges), _) => ranges.iter().any(|(low, high)| {
                Relation::AtLeast.allows(low.rank(value)) && Relation::AtMost.allows(high.rank(value))
            }),
            (Self::Contains(finder), Value::Text(text)) => finder.find(text).is_some(),
            (Self::Matches(regex), Value::Text(text)) => regex.is_match(text),
            _ => false,
        }
    }
}

impl Relation {
    /// Values of different types have no order, and are unequal.
    fn allows(self, order: Option<Ordering>) -> bool {
        order.map_or(self == Self::Unequal, |order| match self {
            Self::Equal => order.is_eq(),
            Self::Unequal => order.is_ne(),
            Self::Less => order.is_lt(),
            Self::AtMost => order.is_le(),
            Self::Greater => order.is_gt(),
            Self::AtLeast => order.is_ge(),
        })
    }
}
