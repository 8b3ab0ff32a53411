//! Tests a combiner against the algebraic laws that the runners rely on.

use std::any::type_name;

use super::CombineFn;
use crate::codec;
use crate::error::{Error, Result};

/// Checks a combiner on the given values. The result must not depend on the order of the values, on
/// how they are split and merged, on whether an accumulator is stored and restored, or on whether a
/// value is added and then retracted (removed again).
///
/// If the combiner is not [exact](CombineFn::is_exact), meaning that order may affect its rounding
/// or ties, the only check is that an accumulator survives encoding and decoding. The running time
/// grows with the square of the number of values.
///
/// ```
/// use panewise::combine::{Mean, check_laws};
///
/// check_laws(&Mean, &[1e100, 0.1, -1e100, 7.0])?;
/// # Ok::<(), panewise::Error>(())
/// ```
pub fn check_laws<V, C: CombineFn<V>>(combiner: &C, values: &[V]) -> Result<()> {
    let fold = |values: &mut dyn Iterator<Item = &V>| {
        let mut accumulator = combiner.empty();
        for value in values {
            combiner.add(&mut accumulator, value);
        }
        accumulator
    };
    let whole = fold(&mut values.iter());
    let stored = codec::round_trip(&whole)?;
    if !combiner.is_exact() {
        return Ok(());
    }
    // Results are compared by their encodings. A result that is an error, such as an overflow,
    // counts as equal to any other error.
    let outcome = |accumulator: &_| {
        combiner
            .result(accumulator)
            .ok()
            .map(|result| codec::encode(&result))
            .transpose()
    };
    let check_same = |a: &C::Accumulator, b: &C::Accumulator, when: &dyn Fn() -> String| {
        if outcome(a)? == outcome(b)? {
            return Ok(());
        }
        let cause = format!(
            "the combiner `{}` gives another result when {}",
            type_name::<C>(),
            when()
        );
        Err(Error::failed(cause).help(
            "make `add` and `merge` associative and commutative and `retract` their inverse; if \
             only rounding or ties differ, return false from `is_exact`",
        ))
    };

    let count = values.len();
    check_same(&whole, &stored, &|| {
        "its accumulator is encoded and decoded".into()
    })?;
    check_same(&whole, &fold(&mut values.iter().rev()), &|| {
        format!("{count} values are added in reverse")
    })?;
    for cut in 0..=count {
        let front = fold(&mut values[..cut].iter());
        let back = fold(&mut values[cut..].iter());
        for (mut merged, other) in [(front.clone(), back.clone()), (back.clone(), front)] {
            combiner.merge(&mut merged, other);
            check_same(&whole, &merged, &|| {
                format!("{count} values are split after {cut} and merged")
            })?;
        }
        if combiner.has_inverse() {
            let mut rest = whole.clone();
            for value in &values[..cut] {
                combiner.retract(&mut rest, value)?;
            }
            check_same(&back, &rest, &|| {
                format!("the first {cut} of {count} values are retracted")
            })?;
        }
    }
    Ok(())
}
