//! The traits that a type needs in order to be an element, to be grouped, or to be a key.

use std::hash::Hash;

use serde::Serialize;
use serde::de::DeserializeOwned;

/// A type that a `PCollection` can hold. Every type that is `Send + 'static` qualifies.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be an element of a collection",
    note = "elements move between threads: use owned types, and `Arc` in place of `Rc`"
)]
pub trait Element: Send + 'static {}

impl<T: Send + 'static> Element for T {}

/// An element that can be grouped, moved between workers (the parallel instances of a transform)
/// and stored.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be grouped, moved or stored",
    note = "derive Clone, Serialize and Deserialize, and use `String` in place of `&str`"
)]
pub trait Data: Element + Clone + Serialize + DeserializeOwned {}

impl<T: Element + Clone + Serialize + DeserializeOwned> Data for T {}

/// A type to group by. Equal keys must serialise identically, because the serialised form decides
/// which worker owns a key.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be a key",
    note = "derive Clone, PartialEq, Eq, Hash, Serialize and Deserialize, and use `String` in place of `&str`"
)]
pub trait Key: Data + Eq + Hash {}

impl<T: Data + Eq + Hash> Key for T {}
