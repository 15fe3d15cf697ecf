//! The rules that an option's declaration chooses from.

use std::collections::BTreeMap;

/// Which sessions an option applies to.
#[derive(PartialEq)]
pub enum Applies {
    /// Every session, and `--reset` refuses it. To refuse a change too, add a check to
    /// `plan::options::merge`.
    Fixed,
    Always,
    /// Those that have a model, and not those that run commands.
    WithModel,
}

/// What a sub-agent gets of an option. Its parent's limits and restrictions bind it in any case.
pub enum ForSubagent<T> {
    /// Only what it chooses.
    Own,
    /// Its parent's choice, unless it makes another.
    Inherits,
    /// Its parent's choice, or one that does not exceed it by this test.
    Narrows(fn(&T, &T) -> bool),
    /// Only what it chooses, which must not exceed its parent's by this test.
    Within(fn(&T, &T) -> bool),
    /// Nothing. The sub-agent is refused if this test says that it has chosen the option.
    Never(fn(&T) -> bool),
}

/// Why a sub-agent cannot have an option, with the option's name.
#[derive(Debug, PartialEq)]
pub enum Excess {
    MoreThanParent(&'static str),
    Unsupported(&'static str),
}

impl<T: Clone + Default> ForSubagent<T> {
    /// Checks the sub-agent's own choice, and gives what it starts from.
    pub fn base(self, name: &'static str, own: &T, parent: &T) -> Result<T, Excess> {
        match self {
            Self::Narrows(exceeds) | Self::Within(exceeds) if exceeds(own, parent) => {
                Err(Excess::MoreThanParent(name))
            }
            Self::Never(is_chosen) if is_chosen(own) => Err(Excess::Unsupported(name)),
            Self::Inherits | Self::Narrows(_) => Ok(parent.clone()),
            Self::Own | Self::Within(_) | Self::Never(_) => Ok(T::default()),
        }
    }
}

pub fn is_higher<T: Ord + Copy + Default>(own: &Option<T>, parent: &Option<T>) -> bool {
    *own > Some(parent.unwrap_or_default())
}

#[expect(clippy::ptr_arg, reason = "it has to take the option's own type")]
pub fn has_more(own: &Vec<String>, parent: &Vec<String>) -> bool {
    own.iter().any(|item| !parent.contains(item))
}

pub fn is_on(switch: &Option<bool>) -> bool {
    *switch == Some(true)
}

/// The stricter of two limits.
pub fn lower<T: PartialOrd + Copy>(limit: Option<T>, ceiling: Option<T>) -> Option<T> {
    limit.filter(|limit| ceiling.is_none_or(|ceiling| *limit < ceiling)).or(ceiling)
}

/// A field that can be left unchosen.
pub trait Choice: Default + PartialEq {
    fn is_unchosen(&self) -> bool {
        *self == Self::default()
    }

    /// This choice, unless a later one replaces it.
    fn then(self, later: Self) -> Self {
        if later.is_unchosen() { self } else { later }
    }

    /// The same, except that lists add up.
    fn plus(self, later: Self) -> Self {
        self.then(later)
    }
}

impl<T: PartialEq> Choice for Option<T> {}

impl<T: PartialEq> Choice for Vec<T> {
    fn plus(mut self, mut later: Self) -> Self {
        later.retain(|item| !self.contains(item));
        self.append(&mut later);
        self
    }
}

impl Choice for BTreeMap<String, String> {
    fn then(self, later: Self) -> Self {
        self.into_iter().chain(later).collect()
    }
}
