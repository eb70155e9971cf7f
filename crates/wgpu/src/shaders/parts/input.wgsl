// What `@input(NAME)` stands for: a tensor with any dtype and strides, read an element at a time.

@buffer(NAME: u32)

fn NAME_bits_at(offset: u32) -> u32 {
    let at = field_at(params.NAME, offset);
    return (NAME_buffer[at.word] >> at.shift) & at.ones;
}

fn NAME_bits(index: vec4u) -> u32 {
    return NAME_bits_at(place(params.NAME, index));
}

fn NAME_float(index: vec4u) -> f32 {
    return widen(params.NAME.dtype, NAME_bits(index));
}
