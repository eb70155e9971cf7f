//! Quantities as people read them: three digits and a unit.

use std::fmt;

pub(crate) struct Seconds(pub f64);

pub(crate) struct FlopRate(pub f64);

pub(crate) struct ByteRate(pub f64);

#[derive(Debug)]
pub(crate) struct Bytes(pub u128);

/// A number of things, and their name in the singular and the plural.
pub(crate) struct Count(pub usize, pub &'static str, pub &'static str);

impl fmt::Display for Seconds {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        scaled(f, self.0 * 1e6, 1000.0, &["µs", "ms", "s"])
    }
}

impl fmt::Display for FlopRate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        scaled(f, self.0 / 1e6, 1000.0, &["MFLOP/s", "GFLOP/s", "TFLOP/s"])
    }
}

impl fmt::Display for ByteRate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        scaled(f, self.0 / 1e6, 1000.0, &["MB/s", "GB/s", "TB/s"])
    }
}

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        scaled(f, self.0 as f64 / 1024.0, 1024.0, &["KiB", "MiB", "GiB", "TiB", "PiB"])
    }
}

impl fmt::Display for Count {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.0, if self.0 == 1 { self.1 } else { self.2 })
    }
}

fn scaled(f: &mut fmt::Formatter<'_>, value: f64, step: f64, units: &[&str]) -> fmt::Result {
    if value >= 999.5 && units.len() > 1 {
        return scaled(f, value / step, step, &units[1..]);
    }
    let decimals = usize::from(value < 99.95) + usize::from(value < 9.995);
    write!(f, "{value:.decimals$} {}", units[0])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_quantity_keeps_three_digits_across_units() {
        let times = [1.234e-6, 99.96e-6, 999.7e-6, 0.0456, 1234.0].map(|seconds| Seconds(seconds).to_string());
        assert_eq!(times, ["1.23 µs", "100 µs", "1.00 ms", "45.6 ms", "1234 s"]);
        assert_eq!(FlopRate(6.5e14).to_string(), "650 TFLOP/s");
        assert_eq!(Bytes(3 << 29).to_string(), "1.50 GiB");
    }
}
