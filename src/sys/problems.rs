//! The last form of an error: the lines that the operator reads.

use std::fmt;

/// Everything that went wrong, one line each. They are printed, and never matched.
///
/// It is empty if a command has already said why it fails.
#[derive(Debug, Clone, Default)]
pub struct Problems(pub Vec<String>);

impl Problems {
    /// A single line.
    pub fn one(problem: impl fmt::Display) -> Self {
        Self(vec![problem.to_string()])
    }

    /// These, followed by any of `more`.
    pub fn and(mut self, more: impl IntoIterator<Item = impl fmt::Display>) -> Self {
        self.0.extend(more.into_iter().map(|problem| problem.to_string()));
        self
    }
}

impl<E: std::error::Error> From<E> for Problems {
    fn from(error: E) -> Self {
        Self::one(error)
    }
}

impl fmt::Display for Problems {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.join("; "))
    }
}

/// Several errors as one line.
pub fn joined(errors: &[impl fmt::Display]) -> String {
    Problems::default().and(errors).to_string()
}
