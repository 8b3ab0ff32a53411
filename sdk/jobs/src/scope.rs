//! What is known of a collection's fields before the job runs.

use std::cell::{Cell, OnceCell, RefCell};
use std::rc::Rc;
use std::sync::Arc;

use panewise::Result;

use crate::mistake::{mistake, unknown};
use crate::row::Row;
use crate::value::Value;

/// Joins of joins can double the fields with each step.
const MOST_FIELDS: usize = 100_000;

/// What later steps have asked of an input.
#[derive(Default)]
pub(crate) struct Demand {
    pub(crate) fields: RefCell<Vec<String>>,
    /// Whether some step writes or stores its rows with all their fields.
    pub(crate) takes_whole_rows: Cell<bool>,
}

pub(crate) type Wanted = Rc<Demand>;

/// The fields that an input has, if it states them, once it has been asked.
pub(crate) type Stated = OnceCell<Option<Vec<String>>>;

#[derive(Clone, Default)]
pub(crate) struct Scope {
    known: Vec<(String, Scope)>,
    rest: Rest,
}

#[derive(Clone)]
enum Rest {
    None,
    Any(Wanted),
    /// Those that all of these have.
    Shared(Rc<[Scope]>),
}

impl Default for Rest {
    fn default() -> Self {
        Self::Any(Wanted::default())
    }
}

impl Scope {
    pub(crate) fn open(wanted: &Wanted) -> Self {
        Self {
            rest: Rest::Any(Rc::clone(wanted)),
            ..Self::default()
        }
    }

    pub(crate) fn closed<'a>(names: impl IntoIterator<Item = &'a str>) -> Self {
        let mut scope = Self {
            rest: Rest::None,
            ..Self::default()
        };
        names
            .into_iter()
            .for_each(|name| scope.add(name, Self::default()));
        scope
    }

    pub(crate) fn shared(scopes: impl IntoIterator<Item = Self>) -> Self {
        let mut all = Vec::new();
        for scope in scopes {
            match &scope.rest {
                Rest::Shared(inner) if scope.known.is_empty() && inner.len() < 64 => {
                    all.extend_from_slice(inner)
                }
                // Unions of unions could otherwise double the work with each step.
                Rest::Shared(_) => {
                    scope.ask_for_all();
                    all.push(Self::default());
                }
                _ => all.push(scope),
            }
        }
        Self {
            rest: Rest::Shared(all.into()),
            ..Self::default()
        }
    }

    pub(crate) fn add(&mut self, name: &str, inner: Self) {
        match self.known.iter_mut().find(|(own, _)| own == name) {
            Some((_, old)) => *old = inner,
            None => self.known.push((name.into(), inner)),
        }
    }

    /// Adds a field that may have others within it.
    pub(crate) fn nest(&mut self, name: &str, inner: Self) -> Result<()> {
        let is_nested = inner.size() > 0;
        self.add(name, inner);
        match is_nested && self.size() > MOST_FIELDS {
            true => Err(mistake(format_args!(
                "its rows would have more than {MOST_FIELDS} fields"
            ))
            .help("put `select` before it")),
            false => Ok(()),
        }
    }

    /// That of the field at the end of a path.
    pub(crate) fn at(&self, path: Option<&[String]>) -> Self {
        let inner = |path: &[String]| path.iter().try_fold(self, |scope, name| scope.inner(name));
        path.filter(|path| !path.is_empty())
            .and_then(inner)
            .cloned()
            .unwrap_or_default()
    }

    fn inner(&self, name: &str) -> Option<&Self> {
        self.known
            .iter()
            .find(|(own, _)| own == name)
            .map(|(_, inner)| inner)
    }

    /// The scopes that a `flatten` has brought together.
    fn parts(&self) -> &[Self] {
        if let Rest::Shared(scopes) = &self.rest {
            scopes
        } else {
            &[]
        }
    }

    /// How many fields are known, with the nested ones.
    fn size(&self) -> usize {
        self.known
            .iter()
            .map(|(_, inner)| 1 + inner.size())
            .chain(self.parts().iter().map(Self::size))
            .sum()
    }

    /// All its fields, if those are known.
    pub(crate) fn names(&self) -> Option<impl Iterator<Item = &str>> {
        matches!(self.rest, Rest::None).then(|| self.known.iter().map(|(name, _)| &**name))
    }

    /// A row of empty fields, as far as those are known.
    fn blank(&self) -> Value {
        let fields = self
            .known
            .iter()
            .map(|(name, inner)| (&**name, inner.blank()));
        self.names()
            .map_or(Value::Null, |_| Row::from_iter(fields).into())
    }

    pub(crate) fn padding(&self) -> Padding {
        let shared = self
            .parts()
            .iter()
            .flat_map(|part| &part.known)
            .filter(|(name, _)| self.inner(name).is_none());
        let nested = self
            .known
            .iter()
            .chain(shared)
            .filter(|(_, inner)| inner.size() > 0);
        Padding(
            nested
                .map(|(name, inner)| (name.clone(), inner.blank(), inner.padding()))
                .collect(),
        )
    }

    /// The columns that its rows have in CSV, if those are known.
    pub(crate) fn columns(&self) -> Option<Vec<String>> {
        let of = |(name, inner): &(String, Self)| match inner.columns() {
            Some(columns) => columns
                .iter()
                .map(|column| format!("{name}_{column}"))
                .collect(),
            None => vec![name.clone()],
        };
        self.names()
            .map(|_| self.known.iter().flat_map(of).collect())
    }

    /// Notes that a field is read, or says that it is not there.
    pub(crate) fn ask(&self, path: &[String]) -> Result<(), String> {
        let Some((name, nested)) = path.split_first() else {
            return Ok(());
        };
        match (self.inner(name), &self.rest) {
            (Some(inner), _) => inner.ask(nested),
            (None, Rest::None) => Err(
                match self.known.iter().find(|(_, inner)| {
                    inner
                        .known
                        .iter()
                        .any(|(own, _)| own.eq_ignore_ascii_case(name))
                }) {
                    Some((outer, _)) => {
                        format!("there is no field `{name}`; did you mean `{outer}.{name}`?")
                    }
                    None => unknown("field", name, self.names().into_iter().flatten()),
                },
            ),
            (None, Rest::Shared(scopes)) => scopes.iter().try_for_each(|scope| scope.ask(path)),
            (None, Rest::Any(wanted)) => {
                let mut fields = wanted.fields.borrow_mut();
                if !fields.contains(name) {
                    fields.push(name.clone());
                }
                Ok(())
            }
        }
    }

    /// Notes that the rows are used with all their fields.
    pub(crate) fn ask_for_all(&self) {
        match &self.rest {
            Rest::None => {}
            Rest::Any(wanted) => wanted.takes_whole_rows.set(true),
            Rest::Shared(scopes) => scopes.iter().for_each(Self::ask_for_all),
        }
    }
}

/// Gives a row that a join has left without a match the same columns as the rest. It has each nested field, what stands in for that if
/// it is null, and the same for those within it.
#[derive(Default)]
pub(crate) struct Padding(Vec<(String, Value, Padding)>);

impl Padding {
    pub(crate) fn apply(&self, row: &mut Row) {
        for (name, blank, within) in &self.0 {
            match row.fields.iter_mut().find(|(own, _)| own == name) {
                Some((_, value @ Value::Null)) => value.clone_from(blank),
                Some((_, Value::Map(inner))) if !within.0.is_empty() => {
                    within.apply(Arc::make_mut(inner))
                }
                _ => {}
            }
        }
    }
}
