//! Measured maps between indices, as formulas.

use itertools::Itertools;

use crate::words::list;

/// The smallest divisor of `size` such that `source(i)` repeats, block by block, within its own block.
pub(crate) fn period(size: usize, source: impl Fn(usize) -> usize) -> usize {
    let repeats =
        |period: usize| (0..size).all(|i| source(i) / period == i / period && source(i) % period == source(i % period));
    (1..size).find(|&period| size.is_multiple_of(period) && repeats(period)).unwrap_or(size)
}

/// A map of one index: a formula if there is one, else its first values.
pub(crate) fn of_one(name: &str, table: &[usize]) -> String {
    const SHOWN: usize = 16;
    let (size, period) = (table.len(), period(table.len(), |i| table[i]));
    let block = if period == size { String::new() } else { format!("{name}/{period} · {period} + ") };
    let turned = || (0..period).all(|i| table[i] == (i + table[0]) % period);
    let mirrored = || (0..period).all(|i| table[i] == period - 1 - i);
    of_two([(name, size), ("", 1)], |i, _| table[i])
        .or_else(|| turned().then(|| format!("{block}({name} + {}) % {period}", table[0])))
        .or_else(|| mirrored().then(|| format!("{block}{} − {name} % {period}", period - 1)))
        .unwrap_or_else(|| format!("{} for {name} = 0, 1, …", list(&table[..period.min(SHOWN)])))
}

/// A map of two indices, each given by its name and size, if it only moves and flips their bits.
pub(crate) fn of_two(axes: [(&str, usize); 2], map: impl Fn(usize, usize) -> usize) -> Option<String> {
    let constant = map(0, 0);
    let bits = axes.map(|(_, size)| size.next_power_of_two().ilog2() as usize);
    let images = [
        (0..bits[0]).map(|bit| map(1 << bit, 0) ^ constant).collect_vec(),
        (0..bits[1]).map(|bit| map(0, 1 << bit) ^ constant).collect_vec(),
    ];
    let part =
        |axis: usize, index: usize| (0..bits[axis]).fold(0, |sum, bit| sum ^ (images[axis][bit] * (index >> bit & 1)));
    if itertools::iproduct!(0..axes[0].1, 0..axes[1].1).any(|(a, b)| map(a, b) != constant ^ part(0, a) ^ part(1, b)) {
        return None;
    }

    let mut fields = Vec::<Field>::new();
    for (axis, images) in images.iter().enumerate() {
        for (from, to) in itertools::iproduct!(0..images.len(), 0..32).filter(|&(from, to)| images[from] >> to & 1 == 1)
        {
            let continues =
                |field: &&mut Field| (field.axis, field.from + field.width, field.to + field.width) == (axis, from, to);
            match fields.iter_mut().find(continues) {
                Some(field) => field.width += 1,
                None => fields.push(Field { axis, from, to, width: 1 }),
            }
        }
    }
    fields.sort_by_key(|field| (std::cmp::Reverse(field.to + field.width), field.to));
    let overlap = fields.iter().tuple_windows().any(|(upper, lower)| lower.to + lower.width > upper.to);
    let terms = fields.iter().map(|field| field.text(axes[field.axis].0, bits[field.axis]));
    let sum = terms.collect_vec().join(if overlap { " xor " } else { " + " });
    Some(match (constant, fields.len()) {
        (_, 0) => constant.to_string(),
        (0, _) => sum,
        (_, 1) => format!("{sum} xor {constant}"),
        _ => format!("({sum}) xor {constant}"),
    })
}

/// Neighbouring bits of an index that stay together.
struct Field {
    axis: usize,
    from: usize,
    to: usize,
    width: usize,
}

impl Field {
    fn text(&self, name: &str, bits: usize) -> String {
        let part = |is_needed: bool, sign: &str, log: usize| {
            if is_needed { format!("{sign}{}", 1usize << log) } else { String::new() }
        };
        let (over, times) = (part(self.from > 0, "/", self.from), part(self.to > 0, " · ", self.to));
        format!("{name}{over}{}{times}", part(self.from + self.width < bits, "%", self.width))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn common_maps_get_their_formulas() {
        let one = |size, map: fn(usize) -> usize| of_one("j", &(0..size).map(map).collect_vec());
        assert_eq!(one(64, |j| j ^ 1), "j xor 1");
        assert_eq!(one(64, |j| j / 16 * 16 + j % 2 * 8 + j / 2 % 8), "j/16 · 16 + j%2 · 8 + j/2%8");
        assert_eq!(one(96, |j| j / 48 * 48 + (j + 5) % 48), "j/48 · 48 + (j + 5) % 48");
        assert_eq!(one(6, |j| [0, 2, 1][j % 3] + j / 3 * 3), "0, 2 and 1 for j = 0, 1, …");
        assert_eq!(of_two([("j", 64), ("c", 32)], |j, c| j / 8 * 8 + c % 8).unwrap(), "j/8 · 8 + c%8");
    }
}
