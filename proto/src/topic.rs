//! Topics, patterns, and the ids that a stream gives its topics.

use std::collections::{HashMap, HashSet};

/// The longest topic, pattern or service name, in bytes.
pub const NAME_LEN_MAX: usize = 255;

/// The most topics on one stream.
pub const TOPICS_MAX: usize = 1 << 20;

/// The most patterns of one subscriber.
pub const PATTERNS_MAX: usize = 16_384;

/// Why a topic or pattern is refused.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum NameError {
    /// Too many bytes.
    #[error("it has {0} bytes, and the limit is {NAME_LEN_MAX}")]
    TooLong(usize),
    /// Nothing before, after or between dots.
    #[error("it has an empty word; write words with one dot between them, as in md.eq.ACME")]
    EmptyWord,
    /// White space or a control character.
    #[error("it has a space or a control character")]
    Unprintable,
    /// A wildcard in a topic.
    #[error("`*` and `>` are wildcards, which only a subscriber's pattern may have")]
    Wildcard,
    /// A wildcard in the wrong place in a pattern.
    #[error("`*` must be a whole word and `>` the whole last word, as in md.*.ACME or md.>")]
    MisplacedWildcard,
}

/// Checks a topic or a service name.
pub fn check_topic(topic: &str) -> Result<(), NameError> {
    check_words(topic)?;
    let has_wildcard = topic.split('.').any(|word| word == "*" || word == ">");
    if has_wildcard {
        Err(NameError::Wildcard)
    } else {
        Ok(())
    }
}

/// Checks a pattern. A wildcard inside a word is refused, since `md.AA*` would quietly match
/// nothing. A topic that has such a word, as some stock symbols do, is matched by a wildcard.
pub fn check_pattern(pattern: &str) -> Result<(), NameError> {
    check_words(pattern)?;
    let words = pattern
        .strip_suffix('>')
        .filter(|rest| rest.is_empty() || rest.ends_with('.'));
    let plain = |word: &str| word == "*" || !word.contains(['*', '>']);
    let fine = words.unwrap_or(pattern).split('.').all(plain);
    if fine {
        Ok(())
    } else {
        Err(NameError::MisplacedWildcard)
    }
}

fn check_words(name: &str) -> Result<(), NameError> {
    if name.len() > NAME_LEN_MAX {
        Err(NameError::TooLong(name.len()))
    } else if name.split('.').any(str::is_empty) {
        Err(NameError::EmptyWord)
    } else if name.chars().any(|c| c.is_whitespace() || c.is_control()) {
        Err(NameError::Unprintable)
    } else {
        Ok(())
    }
}

/// Whether `topic` fits `pattern`, in which `*` is one word and a final `>` is one or more.
pub fn matches(pattern: &str, topic: &str) -> bool {
    let mut words = topic.split('.');
    for wanted in pattern.split('.') {
        match (wanted, words.next()) {
            (">", Some(_)) => return true,
            (wanted, Some(word)) if wanted == "*" || wanted == word => {}
            _ => return false,
        }
    }
    words.next().is_none()
}

/// The 32-bit FNV-1a hash, which names schemas and services where their names do not fit.
pub const fn hash(mut bytes: &[u8]) -> u32 {
    let mut hash = 0x811c_9dc5_u32;
    while let [byte, rest @ ..] = bytes {
        (hash, bytes) = ((hash ^ *byte as u32).wrapping_mul(0x0100_0193), rest);
    }
    hash
}

/// A subscriber's patterns. Consulted once for each topic, never for each message.
#[derive(Debug, Clone, Default)]
pub struct Filter {
    exact: HashSet<String>,
    wild: Vec<String>,
}

impl Filter {
    /// The filter that passes what fits any of `patterns`.
    pub fn new(patterns: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let patterns = patterns.into_iter().map(Into::<String>::into);
        let (wild, exact): (Vec<_>, _) = patterns.partition(|pattern| pattern.contains(['*', '>']));
        Self {
            exact: exact.into_iter().collect(),
            wild,
        }
    }

    /// Whether the subscriber wants `topic`.
    pub fn wants(&self, topic: &str) -> bool {
        self.exact.contains(topic) || self.wild.iter().any(|pattern| matches(pattern, topic))
    }
}

/// A topic as a stream carries it.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Topic {
    /// The dotted name.
    pub name: Box<str>,
    /// Names the type of its messages, or is 0 for plain bytes.
    pub schema: u32,
}

/// A stream's topics. Ids are dense and never change.
#[derive(Debug, Default)]
pub struct Topics {
    by_id: Vec<Topic>,
    ids: HashMap<Topic, u32>,
}

impl Topics {
    /// The topic's id, and whether it is new. `None` once there are [`TOPICS_MAX`].
    pub fn bind(&mut self, topic: Topic) -> Option<(u32, bool)> {
        if let Some(id) = self.id_of(&topic) {
            return Some((id, false));
        }
        let id = (self.by_id.len() < TOPICS_MAX).then_some(self.by_id.len() as u32)?;
        self.by_id.push(topic.clone());
        self.ids.insert(topic, id);
        Some((id, true))
    }

    /// The topic's id, if it has one.
    pub fn id_of(&self, topic: &Topic) -> Option<u32> {
        self.ids.get(topic).copied()
    }

    /// Every topic, indexed by id.
    #[inline]
    pub fn all(&self) -> &[Topic] {
        &self.by_id
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wildcards_match_whole_words() {
        for (pattern, topic, expected) in [
            ("a.b", "a.b", true),
            ("a.b", "a.b.c", false),
            ("a.*", "a.b", true),
            ("a.*", "a", false),
            ("a.*", "a.b.c", false),
            ("*.b.>", "a.b.c.d", true),
            ("a.>", "a", false),
            (">", "a", true),
            ("a", "A", false),
        ] {
            assert_eq!(
                Filter::new([pattern]).wants(topic),
                expected,
                "{pattern} {topic}"
            );
        }
    }

    #[test]
    fn bad_names_are_told_why() {
        assert_eq!(check_topic(""), Err(NameError::EmptyWord));
        assert_eq!(check_topic("a..b"), Err(NameError::EmptyWord));
        assert_eq!(check_topic("a b"), Err(NameError::Unprintable));
        assert_eq!(check_topic("a.*"), Err(NameError::Wildcard));
        assert_eq!(check_topic(&"x".repeat(256)), Err(NameError::TooLong(256)));
        assert_eq!(check_topic("börse.AB*"), Ok(()));
        for pattern in ["a*", "a.>.b", "a>", ">.>"] {
            assert_eq!(
                check_pattern(pattern),
                Err(NameError::MisplacedWildcard),
                "{pattern}"
            );
        }
        assert_eq!([">", "*.a.>"].map(check_pattern), [Ok(()); 2]);
    }
}
